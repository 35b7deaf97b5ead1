#include "fuzz/input.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <sstream>
#include <stdexcept>

namespace moekit::fuzz {
namespace {

constexpr double kMaxTensorBytes = 1 << 16;

std::string with_length(std::string_view header, std::string_view data) {
  const std::uint64_t size = header.size();
  return fmt::format("{}{}{}", std::string_view(reinterpret_cast<const char*>(&size), sizeof(size)), header,
                     data);
}

std::size_t element_bytes(std::string_view type) {
  if (type.ends_with("64")) return 8;
  if (type.ends_with("32")) return 4;
  return type.ends_with("16") ? 2 : 1;
}

// Reads up to the next word that is no integer, and takes that too.
std::vector<std::int64_t> integers_from(std::istream& words) {
  std::vector<std::int64_t> integers{std::istream_iterator<std::int64_t>(words), {}};
  words.clear();
  words.ignore();
  return integers;
}

std::string from_listing(std::string_view listing) {
  std::vector<std::string> entries;
  std::string data;
  std::istringstream lines{std::string(listing)};
  for (std::string line; std::getline(lines, line);) {
    std::istringstream words(line);
    std::string name;
    std::string type;
    if (!(words >> name >> type)) continue;
    const std::vector<std::int64_t> shape = integers_from(words);
    std::vector<std::int64_t> values = integers_from(words);
    if (values.empty()) values = {0};
    const std::size_t size = element_bytes(type);
    auto bytes = static_cast<double>(size);
    for (const std::int64_t extent : shape) bytes *= static_cast<double>(extent);
    const std::size_t begin = data.size();
    for (std::size_t index = 0; bytes <= kMaxTensorBytes && static_cast<double>(index * size) < bytes;
         ++index) {
      data.append(reinterpret_cast<const char*>(&values[index % values.size()]), size);
    }
    entries.push_back(fmt::format(R"("{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", name, type,
                                  fmt::join(shape, ","), begin, data.size()));
  }
  return with_length(fmt::format("{{{}}}", fmt::join(entries, ",")), data);
}

struct ProcessFolder {
  std::string path = std::filesystem::temp_directory_path() / fmt::format("moekit-fuzz-{}", getpid());
  ~ProcessFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }
};

}  // namespace

std::vector<std::string_view> sections_of(std::string_view input) {
  constexpr std::string_view kRule = "\n---\n";
  std::vector<std::string_view> sections;
  for (std::size_t end = input.find(kRule); end != std::string_view::npos; end = input.find(kRule)) {
    sections.push_back(input.substr(0, end));
    input.remove_prefix(end + kRule.size());
  }
  sections.push_back(input);
  return sections;
}

std::string safetensors_of(std::string_view input) {
  const std::size_t line_end = input.find('\n');
  if (line_end == std::string_view::npos) return std::string(input);
  const std::string_view first = input.substr(0, line_end);
  const std::string_view rest = input.substr(line_end + 1);
  if (first == "tensors") return from_listing(rest);
  return first.starts_with('{') ? with_length(first, rest) : std::string(input);
}

std::string fresh_folder() {
  static const ProcessFolder folder;
  std::filesystem::create_directory(folder.path);
  for (const auto& file : std::filesystem::directory_iterator(folder.path)) std::filesystem::remove(file);
  return folder.path;
}

std::string write_file(const std::string& folder, std::string_view name, std::string_view contents) {
  std::string path = fmt::format("{}/{}", folder, name);
  std::ofstream file(path, std::ios::binary);
  require(static_cast<bool>(file << contents << std::flush), "the temporary folder can be written");
  return path;
}

void require(bool holds, const char* property) {
  if (!holds) throw std::logic_error(fmt::format("it is not true that {}", property));
}

}  // namespace moekit::fuzz
