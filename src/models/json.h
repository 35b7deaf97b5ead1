#pragma once

#include <json/forwards.h>

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace moekit::models {

inline constexpr int kMaxJsonDepth = 64;

// A value takes about 100 bytes once it is parsed, and may take 2 in the file. So these are checked first.
struct JsonLimits {
  std::size_t values = 4'000'000;
  std::size_t list_items = 1'000'000;
};

// A value in a JSON document. Whatever it refuses, the message names the document and the field.
class JsonField {
 public:
  // Both require an object at the top. `source` is what messages call the document.
  static JsonField parse(std::string_view text, std::string source, const JsonLimits& limits = {});
  static JsonField read(const std::string& path, std::size_t max_bytes, const JsonLimits& limits = {});

  // A member, which need not be there. Null counts as not there.
  JsonField operator[](std::string_view key) const;
  // A member that has several spellings. Those that are there must agree.
  [[nodiscard]] JsonField any_of(std::initializer_list<std::string_view> spellings) const;
  [[nodiscard]] std::vector<std::string> keys() const;
  void refuse_keys_other_than(std::initializer_list<std::string_view> known) const;

  [[nodiscard]] bool given() const;
  [[nodiscard]] bool is_list() const;
  [[nodiscard]] bool is_text() const;

  // These require the field, unless they take a value for when it is absent.
  [[nodiscard]] std::vector<JsonField> list() const;
  [[nodiscard]] int list_size() const;
  // `index` is below `list_size()`.
  [[nodiscard]] JsonField item(int index) const;
  [[nodiscard]] std::int64_t count() const;
  [[nodiscard]] int integer(int lowest, int highest) const;
  [[nodiscard]] int integer_or(int absent, int lowest, int highest) const;
  [[nodiscard]] float number() const;
  [[nodiscard]] float number_or(float absent) const;
  [[nodiscard]] bool flag() const;
  [[nodiscard]] bool flag_or(bool absent) const;
  [[nodiscard]] std::string text() const;
  [[nodiscard]] std::string text_or(std::string_view absent) const;
  // The index of its text among `choices`.
  [[nodiscard]] int choice(std::initializer_list<std::string_view> choices) const;

  // Throws "<source>: '<field>' must be <rule>, got <value>", or that it is missing.
  [[noreturn]] void must_be(std::string_view rule) const;
  [[nodiscard]] const std::string& source() const;
  [[nodiscard]] const Json::Value& value() const { return *value_; }

 private:
  struct Document;
  JsonField(std::shared_ptr<const Document> document, const Json::Value& value, std::string path);
  void require_object() const;

  std::shared_ptr<const Document> document_;
  const Json::Value* value_;
  std::string path_;
};

}  // namespace moekit::models
