#pragma once

#include <functional>
#include <string>
#include <vector>

namespace moekit::parallel {

// A library that is loaded at run time, and stays loaded. Its functions return 0 for success.
class SharedLibrary {
 public:
  struct Wanted {
    // As "MPI".
    std::string title;
    // If the process has this symbol already, nothing is loaded.
    std::string symbol;
    // The environment variable that may name the file, in place of `files`.
    std::string variable;
    std::vector<std::string> files;
  };

  // Throws Unsupported, saying where it looked.
  explicit SharedLibrary(const Wanted& wanted);

  // Null if it has none.
  [[nodiscard]] static void* find(const char* symbol);
  [[nodiscard]] void* require(const char* symbol) const;
  // Throws CommunicationError.
  [[noreturn]] void fail_with(const char* function, int status) const;

  std::function<std::string(int status)> describe_status;

 private:
  std::string title_;
};

// A function of such a library, which throws if it fails.
template <typename... Parameters>
class LibraryFunction {
 public:
  LibraryFunction(const SharedLibrary& library, const char* name)
      : library_(library), name_(name), unchecked_(reinterpret_cast<Pointer>(library.require(name))) {}

  void operator()(Parameters... arguments) const {
    if (const int status = unchecked(arguments...); status != 0) library_.fail_with(name_, status);
  }

  int unchecked(Parameters... arguments) const { return unchecked_(arguments...); }

 private:
  using Pointer = int (*)(Parameters...);

  const SharedLibrary& library_;
  const char* name_;
  Pointer unchecked_;
};

}  // namespace moekit::parallel
