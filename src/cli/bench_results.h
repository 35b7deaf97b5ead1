#pragma once

#include <optional>
#include <string>

#include "cli/bench_table.h"
#include "cli/program.h"
#include "layer/atomic_file.h"

namespace moekit::cli {

// Prints and saves a benchmark's rows as they come.
class BenchResults {
 public:
  struct Paths {
    std::optional<std::string> json{};
    std::optional<std::string> csv{};
  };

  // With no paths it is silent, as all ranks but the first are.
  explicit BenchResults(const std::optional<Paths>& paths);

  // It calls this object.
  bench::Listener listener();
  [[nodiscard]] bool started() const { return planned_ > 0; }
  void show_progress();
  // Ranks the rows if they were searched or their layers differ. Throws if none could run.
  ExitCode finish(bool searched);

 private:
  // A file is saved after each row, so that a run that is killed keeps those that it finished. A pipe stays
  // open, and is written once.
  class Output {
   public:
    Output(std::optional<std::string> path, std::string (*text_of)(const bench::Run&));

    [[nodiscard]] bool is_standard_output() const { return path_ == "-"; }
    void save(const bench::Run& run);

   private:
    void write(AtomicFile&& file, const bench::Run& run) const;

    std::optional<std::string> path_;
    std::string (*text_of_)(const bench::Run&);
    std::optional<AtomicFile> pipe_;
  };

  void start(const bench::Run& outline);
  void add(const bench::Row& row);

  bool speaks_;
  Output json_;
  Output csv_;
  bench::Run run_;
  std::size_t planned_ = 0;
  std::optional<BenchTable> table_;
  std::string action_;
};

}  // namespace moekit::cli
