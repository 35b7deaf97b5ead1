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

// The place of the quotation mark that closes the string which opens at `start`, or the text's end.
std::size_t end_of_string(std::string_view text, std::size_t start) {
  for (std::size_t end = start; (end = text.find('"', end + 1)) != std::string_view::npos;) {
    const std::size_t backslashes = end - 1 - text.find_last_not_of('\\', end - 1);
    if (backslashes % 2 == 0) return end;
  }
  return text.size();
}

// Counts brackets and commas, and leaves the syntax to the parser.
void require_limits(std::string_view text, const std::string& source, const JsonLimits& limits) {
  struct Open {
    bool is_list;
    std::size_t items;
  };
  std::vector<Open> open;
  std::size_t values = 0;
  for (std::size_t place = 0; place < text.size(); ++place) {
    const char letter = text[place];
    if (letter <= ' ') continue;
    if (letter == '"') place = end_of_string(text, place);
    if ((letter == ']' || letter == '}') && !open.empty()) open.pop_back();
    if (letter != '[' && letter != '{' && letter != ',') continue;
    if (letter != ',') open.push_back({letter == '[', 0});
    if (std::ssize(open) > kMaxJsonDepth) fail("{}: is nested more than {} deep", source, kMaxJsonDepth);
    if (++values > limits.values) fail("{}: has more than {} values", source, limits.values);
    if (!open.empty() && open.back().is_list && ++open.back().items > limits.list_items) {
      fail("{}: has a list of more than {} items, which is the limit for this kind of file", source,
           limits.list_items);
    }
  }
}

}  // namespace

struct JsonField::Document {
  std::string source;
  Json::Value root;
};

JsonField::JsonField(std::shared_ptr<const Document> document, const Json::Value& value, std::string path)
    : document_(std::move(document)), value_(&value), path_(std::move(path)) {}

JsonField JsonField::parse(std::string_view text, std::string source, const JsonLimits& limits) {
  require_limits(text, source, limits);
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

JsonField JsonField::read(const std::string& path, std::size_t max_bytes, const JsonLimits& limits) {
  return parse(MappedFile(path, max_bytes).contents(), path, limits);
}

void JsonField::require_object() const {
  if (given() && !value_->isObject()) must_be("an object");
}

JsonField JsonField::operator[](std::string_view key) const {
  require_object();
  // Each value below a key has a copy of it, for messages.
  constexpr std::size_t kLongestShown = 256;
  const Json::Value* member = value_->find(key.data(), key.data() + key.size());
  return {document_, member != nullptr ? *member : Json::Value::nullSingleton(),
          fmt::format("{}{}{}", path_, path_.empty() ? "" : ".", key.substr(0, kLongestShown))};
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
  std::vector<JsonField> items;
  items.reserve(list_size());
  for (const Json::Value& entry : *value_) {
    items.push_back({document_, entry, fmt::format("{}[{}]", path_, items.size())});
  }
  return items;
}

int JsonField::list_size() const {
  if (!is_list()) must_be("a list");
  return static_cast<int>(value_->size());
}

JsonField JsonField::item(int index) const {
  return {document_, (*value_)[index], fmt::format("{}[{}]", path_, index)};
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
