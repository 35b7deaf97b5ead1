#include "cli/program.h"

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <charconv>
#include <cstdio>

#include "layer/fail.h"

namespace moekit::cli {
namespace {

// CLI11's own conversion reads "010" as octal and saturates on overflow.
template <typename Number>
Number parse_number(const Argument& argument, std::string_view text) {
  Number value{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error == std::errc::result_out_of_range) fail("{} is out of range: {}", argument.name, text);
  if (error != std::errc{} || end != text.end()) {
    fail("{} needs {}, got '{}'", argument.name, std::is_integral_v<Number> ? "an integer" : "a number",
         text);
  }
  return value;
}

CLI::Option* add_scalar(CLI::App& app, const Argument& argument, const std::string& type,
                        const std::function<void(const std::string&)>& store) {
  return app.add_option_function(argument.name, store, argument.help)
      ->required(argument.required)
      ->type_name(type);
}

CLI::Option* add_list(CLI::App& app, const Argument& argument, const std::string& type,
                      const std::function<void(const std::vector<std::string>&)>& store) {
  return app.add_option_function(argument.name, store, argument.help)
      ->required(argument.required)
      ->type_name(type)
      ->delimiter(',');
}

void show_default(CLI::Option* option, const std::string& text) {
  if (!option->get_required()) option->default_str(text);
}

ExitCode report(const std::exception& error, ExitCode code) {
  std::fflush(stdout);
  fmt::print(stderr, "moekit: {}\n", error.what());
  return code;
}

}  // namespace

void Command::option(const Argument& argument, std::string& value) const {
  show_default(add_scalar(*app_, argument, "TEXT", [&value](const std::string& text) { value = text; }),
               value);
}

void Command::option(const Argument& argument, std::int64_t& value) const {
  const auto store = [argument, &value](const std::string& text) {
    value = parse_number<std::int64_t>(argument, text);
  };
  show_default(add_scalar(*app_, argument, "INT", store), fmt::format("{}", value));
}

void Command::option(const Argument& argument, double& value) const {
  const auto store = [argument, &value](const std::string& text) {
    value = parse_number<double>(argument, text);
  };
  show_default(add_scalar(*app_, argument, "NUMBER", store), fmt::format("{}", value));
}

void Command::option(const Argument& argument, std::optional<std::string>& value) const {
  add_scalar(*app_, argument, "TEXT", [&value](const std::string& text) { value = text; });
}

void Command::option(const Argument& argument, std::optional<std::int64_t>& value) const {
  add_scalar(*app_, argument, "INT", [argument, &value](const std::string& text) {
    value = parse_number<std::int64_t>(argument, text);
  });
}

void Command::option(const Argument& argument, std::optional<double>& value) const {
  add_scalar(*app_, argument, "NUMBER",
             [argument, &value](const std::string& text) { value = parse_number<double>(argument, text); });
}

void Command::option(const Argument& argument, std::vector<std::string>& values) const {
  add_list(*app_, argument, "TEXT", [&values](const std::vector<std::string>& texts) { values = texts; });
}

void Command::option(const Argument& argument, std::vector<std::int64_t>& values) const {
  add_list(*app_, argument, "INT", [argument, &values](const std::vector<std::string>& texts) {
    values.clear();
    for (const std::string& text : texts) values.push_back(parse_number<std::int64_t>(argument, text));
  });
}

void Command::paths(const Argument& argument, std::vector<std::string>& values) const {
  add_list(*app_, argument, "PATH", [&values](const std::vector<std::string>& texts) {
    values = texts;
  })->delimiter('\0');
}

void Command::flag(const Argument& argument, bool& value) const {
  app_->add_flag(argument.name, value, argument.help);
}

Program::Program() : app_(std::make_unique<CLI::App>("A fast mixture-of-experts layer.", "moekit")) {
  app_->set_version_flag("--version", "moekit " MOEKIT_VERSION);
  app_->require_subcommand(0, 1);
}

Program::~Program() = default;

Command Program::add(const std::string& name, const std::string& summary, std::function<ExitCode()> action) {
  return add(Command(app_.get()), name, summary, std::move(action));
}

Command Program::add_group(const std::string& name, const std::string& summary) {
  return Command(app_->add_subcommand(name, summary)->require_subcommand(1));
}

Command Program::add(const Command& group, const std::string& name, const std::string& summary,
                     std::function<ExitCode()> action) {
  CLI::App* command = group.app_->add_subcommand(name, summary);
  command->callback([this, action = std::move(action)] { chosen_ = action; });
  return Command(command);
}

ExitCode Program::run(int argc, const char* const* argv) {
  try {
    app_->parse(argc, argv);
    if (!chosen_) fail("a subcommand is needed\n{}", app_->help());
    const ExitCode code = chosen_();
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) fail<Error>("cannot write to standard output");
    return code;
  } catch (const CLI::Success& request) {
    app_->exit(request);
    return ExitCode::done;
  } catch (const CLI::ParseError& error) {
    return report(error, ExitCode::bad_input);
  } catch (const InvalidInput& error) {
    return report(error, ExitCode::bad_input);
  } catch (const Unsupported& error) {
    return report(error, ExitCode::bad_input);
  } catch (const std::exception& error) {
    return report(error, ExitCode::check_failed);
  }
}

}  // namespace moekit::cli
