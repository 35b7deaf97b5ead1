#include "cli/commands.h"

int main(int argc, char** argv) {
  moekit::cli::Program program;
  return static_cast<int>(program.run(argc, argv));
}
