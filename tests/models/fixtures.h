#pragma once

#include <gmock/gmock.h>
#include <json/json.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>

#include "moekit/error.h"

namespace moekit::model_tests {

// A folder that goes with its test.
class Folder {
 public:
  Folder() {
    if (mkdtemp(path_.data()) == nullptr) throw std::runtime_error("cannot create " + path_);
  }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder() { std::filesystem::remove_all(path_); }

  [[nodiscard]] const std::string& path() const { return path_; }
  std::string operator/(const std::string& name) const { return path_ + "/" + name; }

  std::string write(const std::string& name, const std::string& contents) const {
    // Some file systems flush a file that is overwritten, which is slow.
    std::filesystem::remove(*this / name);
    std::ofstream(*this / name, std::ios::binary) << contents;
    return *this / name;
  }

 private:
  std::string path_ = ::testing::TempDir() + "moekit-XXXXXX";
};

inline std::string real_config(const std::string& name) { return "tests/data/configs/" + name + ".json"; }

inline Json::Value read_json(const std::string& path) {
  Json::Value value;
  std::ifstream(path) >> value;
  return value;
}

inline std::string json_text(const Json::Value& value) {
  Json::StreamWriterBuilder builder;
  builder["indentation"] = "";
  return Json::writeString(builder, value);
}

// The message of the exception that `action` throws.
template <typename Exception = InvalidInput, typename Action>
std::string refusal_of(Action action) {
  try {
    action();
  } catch (const Exception& error) {
    return error.what();
  }
  return "nothing was refused";
}

}  // namespace moekit::model_tests
