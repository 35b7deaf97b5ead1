#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace CLI {
class App;
}

// The part of CLI11 that subcommands use. Its header is slow to compile, so only program.cpp includes it.
namespace moekit::cli {

enum class ExitCode : std::uint8_t { done = 0, check_failed = 1, bad_input = 2 };

// A name such as "--layer" declares an option, and one such as "DIR" a positional argument.
struct Argument {
  std::string name;
  std::string help;
  bool required = false;
};

// A subcommand. Each `value` holds its default, and must outlive parsing: let the action own it.
class Command {
 public:
  void option(const Argument& argument, std::string& value) const;
  void option(const Argument& argument, std::int64_t& value) const;
  void option(const Argument& argument, double& value) const;
  void option(const Argument& argument, std::optional<std::string>& value) const;
  void option(const Argument& argument, std::optional<std::int64_t>& value) const;
  void option(const Argument& argument, std::optional<double>& value) const;
  // Lists are separated by commas.
  void option(const Argument& argument, std::vector<std::string>& values) const;
  void option(const Argument& argument, std::vector<std::int64_t>& values) const;
  // A list that is not split at commas.
  void paths(const Argument& argument, std::vector<std::string>& values) const;
  void flag(const Argument& argument, bool& value) const;

 private:
  friend class Program;
  explicit Command(CLI::App* app) : app_(app) {}

  CLI::App* app_;
};

class Program {
 public:
  Program();
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program();

  // `action` runs once the arguments are parsed. If it throws, the message goes to standard error;
  // InvalidInput and Unsupported then exit with `bad_input`, and anything else with `check_failed`.
  Command add(const std::string& name, const std::string& summary, std::function<ExitCode()> action);
  // A subcommand that only holds others, which the next function adds.
  Command add_group(const std::string& name, const std::string& summary);
  Command add(const Command& group, const std::string& name, const std::string& summary,
              std::function<ExitCode()> action);
  ExitCode run(int argc, const char* const* argv);

 private:
  std::unique_ptr<CLI::App> app_;
  std::function<ExitCode()> chosen_;
};

}  // namespace moekit::cli
