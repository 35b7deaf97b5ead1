#include "models/json.h"

#include <fmt/format.h>
#include <json/reader.h>
#include <json/value.h>
#include <json/writer.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <sstream>

#include "layer/fail.h"
#include "models/mapped_file.h"

namespace moekit::models {
namespace {

std::string excerpt(const Json::Value& value) {
  constexpr std::size_t kLongest = 60;
  Json::StreamWriterBuilder builder;
  builder["indentation"] = "";
  builder["useSpecialFloats"] = true;
  builder["precision"] = std::numeric_limits<double>::digits10;
  const std::string text = Json::writeString(builder, value);
  return text.size() > kLongest ? text.substr(0, kLongest) + "..." : text;
}

// JsonCpp gives each error as "* <place>\n  <cause>\n".
std::string first_error(const std::string& errors) {
  std::istringstream lines(errors);
  std::string place;
  std::string cause;
  std::getline(lines.ignore(2), place);
  std::getline(lines >> std::ws, cause);
  return fmt::format("{}: {}", place, cause);
}

}  // namespace

struct JsonField::Document {
  std::string source;
  Json::Value root;
};

JsonField::JsonField(std::shared_ptr<const Document> document, const Json::Value& value, std::string path)
    : document_(std::move(document)), value_(&value), path_(std::move(path)) {}

JsonField JsonField::parse(std::string_view text, std::string source) {
  Json::CharReaderBuilder builder;
  Json::CharReaderBuilder::strictMode(&builder.settings_);
  builder["allowSpecialFloats"] = true;  // Python writes a bare Infinity
  builder["stackLimit"] = kMaxJsonDepth;
  const std::unique_ptr<Json::CharReader> reader(builder.newCharReader());
  const auto document = std::make_shared<Document>(Document{std::move(source), {}});
  std::string errors;
  try {
    if (!reader->parse(text.data(), text.data() + text.size(), &document->root, &errors)) {
      fail("{}: is not valid JSON in UTF-8: {}", document->source, first_error(errors));
    }
  } catch (const Json::Exception&) {
    fail("{}: is nested more than {} deep", document->source, kMaxJsonDepth);
  }
  if (!document->root.isObject()) fail("{}: must hold a JSON object", document->source);
  return {document, document->root, ""};
}

JsonField JsonField::read(const std::string& path, std::size_t max_bytes) {
  const MappedFile file(path);
  if (file.contents().size() > max_bytes) {
    fail("{}: has {} bytes, and the limit for this kind of file is {}", path, file.contents().size(),
         max_bytes);
  }
  return parse(file.contents(), path);
}

void JsonField::require_object() const {
  if (given() && !value_->isObject()) must_be("an object");
}

JsonField JsonField::operator[](std::string_view key) const {
  require_object();
  const Json::Value* member = value_->find(key.data(), key.data() + key.size());
  return {document_, member != nullptr ? *member : Json::Value::nullSingleton(),
          fmt::format("{}{}{}", path_, path_.empty() ? "" : ".", key)};
}

JsonField JsonField::any_of(std::initializer_list<std::string_view> spellings) const {
  JsonField found = (*this)[fmt::format("{}", fmt::join(spellings, "' or '"))];
  for (const std::string_view spelling : spellings) {
    const JsonField member = (*this)[spelling];
    if (!member.given()) continue;
    if (found.given() && *found.value_ != *member.value_) {
      member.must_be(fmt::format("the same as '{}', which is {}", found.path_, excerpt(*found.value_)));
    }
    found = member;
  }
  return found;
}

std::vector<std::string> JsonField::keys() const {
  require_object();
  return value_->getMemberNames();
}

void JsonField::refuse_keys_other_than(std::initializer_list<std::string_view> known) const {
  for (const std::string& key : keys()) {
    if (std::find(known.begin(), known.end(), key) != known.end()) continue;
    fail("{}: unknown field '{}'; the fields are {}", source(), (*this)[key].path_, fmt::join(known, ", "));
  }
}

bool JsonField::given() const { return !value_->isNull(); }
bool JsonField::is_list() const { return value_->isArray(); }
bool JsonField::is_text() const { return value_->isString(); }

std::vector<JsonField> JsonField::list() const {
  if (!is_list()) must_be("a list");
  std::vector<JsonField> items;
  for (const Json::Value& item : *value_) {
    items.push_back({document_, item, fmt::format("{}[{}]", path_, items.size())});
  }
  return items;
}

std::int64_t JsonField::count() const {
  if (!value_->isInt64() || value_->asInt64() < 0) must_be("an integer from 0 to 2^63 - 1");
  return value_->asInt64();
}

int JsonField::integer(int lowest, int highest) const {
  if (!value_->isInt() || value_->asInt() < lowest || value_->asInt() > highest) {
    must_be(fmt::format("an integer from {} to {}", lowest, highest));
  }
  return value_->asInt();
}

int JsonField::integer_or(int absent, int lowest, int highest) const {
  return given() ? integer(lowest, highest) : absent;
}

float JsonField::number() const {
  if (!value_->isNumeric() || !(std::abs(value_->asDouble()) <= std::numeric_limits<float>::max())) {
    must_be("a finite number");
  }
  return value_->asFloat();
}

float JsonField::number_or(float absent) const { return given() ? number() : absent; }

bool JsonField::flag() const {
  if (!value_->isBool()) must_be("true or false");
  return value_->asBool();
}

bool JsonField::flag_or(bool absent) const { return given() ? flag() : absent; }

std::string JsonField::text() const {
  if (!is_text()) must_be("a string");
  return value_->asString();
}

std::string JsonField::text_or(std::string_view absent) const {
  return given() ? text() : std::string(absent);
}

int JsonField::choice(std::initializer_list<std::string_view> choices) const {
  const auto* found = std::find(choices.begin(), choices.end(), text());
  if (found == choices.end()) must_be(fmt::format("\"{}\"", fmt::join(choices, "\" or \"")));
  return static_cast<int>(found - choices.begin());
}

void JsonField::must_be(std::string_view rule) const {
  if (!given()) fail("{}: '{}' is missing", source(), path_);
  fail("{}: '{}' must be {}, got {}", source(), path_, rule, excerpt(*value_));
}

const std::string& JsonField::source() const { return document_->source; }

}  // namespace moekit::models
