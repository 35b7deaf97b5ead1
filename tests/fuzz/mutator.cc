// Most changes to bytes only break the syntax. So half of the time, this changes whole words instead.
#include <algorithm>
#include <array>
#include <cctype>
#include <cstdint>
#include <fstream>
#include <random>
#include <string>
#include <string_view>
#include <vector>

extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t max_size);

namespace {

constexpr std::array kNumbers = {"0",       "1",          "2",  "3",   "4",    "8",
                                 "16",      "31",         "32", "64",  "128",  "4096",
                                 "1048576", "2147483647", "-1", "0.5", "1e38", "4611686018427387904"};
constexpr std::array kOtherValues = {"null", "true", "false", "[]", "{}", "[0,1]", "[32,32]", "\"\""};

// The dictionary's plain words.
std::vector<std::string> names = {"name"};

bool is_in_word(unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; }

void change_word(std::string& text, std::minstd_rand& random) {
  const auto pick = [&](const auto& items) { return std::string(items[random() % items.size()]); };
  std::vector<std::pair<std::size_t, std::size_t>> words;
  for (auto end = text.begin(); end != text.end();) {
    const auto start = std::find_if(end, text.end(), is_in_word);
    end = std::find_if_not(start, text.end(), is_in_word);
    if (start != end) words.emplace_back(start - text.begin(), end - start);
  }
  if (words.empty()) return;
  const auto [start, length] = words[random() % words.size()];
  const std::string old = text.substr(start, length);
  const bool is_number = std::isdigit(static_cast<unsigned char>(old.front())) != 0;

  if (const std::size_t brace = text.rfind('{', start); brace != std::string::npos && random() % 4 == 0) {
    const std::array values = {pick(kNumbers), pick(kOtherValues), '"' + pick(names) + '"'};
    text.insert(brace + 1, '"' + pick(names) + "\":" + pick(values) + ',');
    return;
  }
  const std::string fresh =
      is_number ? (random() % 8 == 0 ? pick(kOtherValues) : pick(kNumbers)) : pick(names);
  // Sizes and names must often agree across a file.
  const bool everywhere = random() % 4 == 0;
  for (auto word = words.rbegin(); word != words.rend(); ++word) {
    if (word->first == start || (everywhere && text.compare(word->first, word->second, old) == 0)) {
      text.replace(word->first, word->second, fresh);
    }
  }
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* count, char*** arguments) {
  constexpr std::string_view kOption = "-dict=";
  for (int index = 1; index < *count; ++index) {
    if (!std::string_view((*arguments)[index]).starts_with(kOption)) continue;
    std::ifstream dictionary((*arguments)[index] + kOption.size());
    for (std::string line; std::getline(dictionary, line);) {
      if (line.starts_with('"') && line.find('\\') == std::string::npos)
        names.push_back(line.substr(1, line.size() - 2));
    }
  }
  return 0;
}

extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t max_size,
                                               unsigned seed) {
  std::minstd_rand random(seed);
  std::string text(data, data + size);
  if (random() % 2 == 0) {
    change_word(text, random);
    if (text.size() <= max_size) return std::copy(text.begin(), text.end(), data) - data;
  }
  return LLVMFuzzerMutate(data, size, max_size);
}
