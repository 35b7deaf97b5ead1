#include "parallel/shared_library.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <cstdlib>

#include "layer/fail.h"
#include "moekit/parallel.h"

namespace moekit::parallel {

SharedLibrary::SharedLibrary(const Wanted& wanted) : title_(wanted.title) {
  if (find(wanted.symbol.c_str()) != nullptr) return;
  const char* named = std::getenv(wanted.variable.c_str());
  const bool is_named = named != nullptr && *named != '\0';
  std::vector<std::string> reasons;
  for (const std::string& file : is_named ? std::vector<std::string>{named} : wanted.files) {
    // Global, since an MPI's own plugins look for its symbols.
    if (dlopen(file.c_str(), RTLD_NOW | RTLD_GLOBAL) != nullptr) return;
    reasons.emplace_back(dlerror());
  }
  fail<Unsupported>(
      "{} could not be loaded ({}): install it, and put its folder on LD_LIBRARY_PATH or its file in {}",
      title_, fmt::join(reasons, "; "), wanted.variable);
}

void* SharedLibrary::find(const char* symbol) { return dlsym(RTLD_DEFAULT, symbol); }

void* SharedLibrary::require(const char* symbol) const {
  if (void* found = find(symbol)) return found;
  fail<Unsupported>("the library that was loaded as {} lacks {}", title_, symbol);
}

void SharedLibrary::fail_with(const char* function, int status) const {
  fail<CommunicationError>("{} failed: {}", function, describe_status(status));
}

}  // namespace moekit::parallel
