#include "cli/commands.h"

int main(int argc, char** argv) {
  moekit::cli::Program program;
  moekit::cli::add_bench(program);
  moekit::cli::add_compare(program);
  moekit::cli::add_explain(program);
  moekit::cli::add_flops(program);
  moekit::cli::add_info(program);
  moekit::cli::add_models(program);
  moekit::cli::add_report(program);
  moekit::cli::add_run(program);
  moekit::cli::add_tables(program);
  moekit::cli::add_tune(program);
  return static_cast<int>(program.run(argc, argv));
}
