#pragma once

#include "cli/program.h"

// Each subcommand has a file of its name, which defines the function that adds it.
namespace moekit::cli {

void add_bench(Program& program);
void add_compare(Program& program);
void add_explain(Program& program);
void add_flops(Program& program);
void add_info(Program& program);
void add_models(Program& program);
void add_report(Program& program);
void add_run(Program& program);
void add_tables(Program& program);
void add_tune(Program& program);

}  // namespace moekit::cli
