#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace moekit::bench {

// Makes text safe in an element or a quoted attribute.
std::string escaped(std::string_view text);

struct Point {
  // Both are above 0.
  double x = 0;
  double y = 0;
  // Shown under the pointer. A point without it gets no mark.
  std::string tip{};
};

struct Line {
  // Its CSS classes.
  std::string style;
  std::vector<Point> points{};
};

struct Plot {
  std::string x_title;
  std::string y_title;
  // By default, round numbers.
  std::vector<double> x_ticks{};
  // Later ones are drawn over earlier ones.
  std::vector<Line> lines{};
};

// With both axes logarithmic. There is at least one point.
std::string plot_svg(const Plot& plot);

}  // namespace moekit::bench
