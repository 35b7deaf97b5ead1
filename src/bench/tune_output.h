#pragma once

#include <set>
#include <string>

#include "bench/tune_search.h"
#include "plan/table.h"

// The files that a tuner writes. Each change rereads the file under a lock and replaces it whole, so a kill
// loses nothing that was saved, and other tuners may write the same file.
namespace moekit::bench {

class TableOutput {
 public:
  // Starts the table if there is none. Throws if the file is something else, or cannot be written.
  explicit TableOutput(std::string path);

  // The keys that have a row that is not stale.
  [[nodiscard]] std::set<TableKey> finished() const;
  // Takes the place of the key's rows, unless one is faster and `overrules` is false. Stale rows stay.
  void save(const TableRow& row, bool overrules) const;

 private:
  [[nodiscard]] std::vector<TableRow> rows() const;

  std::string path_;
};

// A CSV with a row for each tactic in each bucket.
class CandidateOutput {
 public:
  explicit CandidateOutput(std::string path);

  void save(const TableKey& key, const BucketResult& result) const;

 private:
  void append(const std::string& lines) const;

  std::string path_;
};

// `result` must have a winner.
TableRow table_row(const TableKey& key, const BucketResult& result);

}  // namespace moekit::bench
