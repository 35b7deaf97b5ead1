#include "bench/plot.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <limits>

namespace moekit::bench {
namespace {

constexpr double kWidth = 620;
constexpr double kHeight = 400;
constexpr double kLeft = 68;
constexpr double kRight = kWidth - 16;
constexpr double kTop = 10;
constexpr double kBottom = kHeight - 46;

class Axis {
 public:
  Axis(const Plot& plot, double Point::*member, double start, double end) : start_(start), end_(end) {
    for (const Line& line : plot.lines) {
      for (const Point& point : line.points) {
        lowest_ = std::min(lowest_, std::log10(point.*member));
        highest_ = std::max(highest_, std::log10(point.*member));
      }
    }
    // A narrow range still gets a few ticks.
    const double margin = std::max(0.04 * (highest_ - lowest_), (0.8 - (highest_ - lowest_)) / 2);
    lowest_ -= margin;
    highest_ += margin;
  }

  [[nodiscard]] double place(double value) const {
    return std::lerp(start_, end_, (std::log10(value) - lowest_) / (highest_ - lowest_));
  }

  // Those of `wanted`, or of the round numbers, that lie on the axis and at least `gap` apart.
  [[nodiscard]] std::vector<double> ticks(std::vector<double> wanted, double gap) const {
    const bool fine = std::abs(place(2) - place(1)) >= gap;
    const bool round = wanted.empty();
    for (auto power = static_cast<int>(std::floor(lowest_)); round && power <= highest_; ++power) {
      for (const double digit : fine ? std::vector{1.0, 2.0, 5.0} : std::vector{1.0})
        wanted.push_back(digit * std::pow(10, power));
    }
    std::vector<double> kept;
    for (const double value : wanted) {
      if (std::log10(value) < lowest_ || std::log10(value) > highest_) continue;
      if (kept.empty() || std::abs(place(value) - place(kept.back())) >= gap) kept.push_back(value);
    }
    return kept;
  }

 private:
  double start_;
  double end_;
  double lowest_ = std::numeric_limits<double>::infinity();
  double highest_ = -lowest_;
};

std::string line_svg(const Line& line, const Axis& across, const Axis& up) {
  std::string path;
  std::string marks;
  for (const Point& point : line.points) {
    const double x = across.place(point.x);
    const double y = up.place(point.y);
    path += fmt::format("{:.1f},{:.1f} ", x, y);
    if (point.tip.empty()) continue;
    marks += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="3.5"><title>{}</title></circle>)", x, y,
                         escaped(point.tip));
  }
  return fmt::format("<g class=\"line {}\"><polyline points=\"{}\"/>{}</g>\n", line.style, path, marks);
}

}  // namespace

std::string escaped(std::string_view text) {
  std::string safe;
  for (const char letter : text) {
    const bool special = std::string_view("<>&\"'").find(letter) != std::string_view::npos;
    safe += special ? fmt::format("&#{};", static_cast<int>(letter)) : std::string(1, letter);
  }
  return safe;
}

std::string plot_svg(const Plot& plot) {
  const Axis across(plot, &Point::x, kLeft, kRight);
  const Axis up(plot, &Point::y, kBottom, kTop);
  std::string svg = fmt::format("<svg viewBox=\"0 0 {} {}\" role=\"img\" aria-label=\"{} against {}\">\n",
                                kWidth, kHeight, escaped(plot.y_title), escaped(plot.x_title));
  for (const double value : across.ticks(plot.x_ticks, 38)) {
    svg += fmt::format(R"(<path class="grid" d="M{0:.1f} {1}V{2}"/><text x="{0:.1f}" y="{3}">{4:.7g}</text>)",
                       across.place(value), kTop, kBottom, kBottom + 18, value);
  }
  for (const double value : up.ticks({}, 22)) {
    svg += fmt::format(
        R"(<path class="grid" d="M{1} {0:.1f}H{2}"/><text class="end" x="{3}" y="{0:.1f}" dy="4">{4:.7g}</text>)",
        up.place(value), kLeft, kRight, kLeft - 6, value);
  }
  svg += fmt::format(R"(<path class="frame" d="M{} {}V{}H{}"/>)", kLeft, kTop, kBottom, kRight);
  svg += fmt::format(R"(<text x="{}" y="{}">{}</text>)", (kLeft + kRight) / 2, kHeight - 6,
                     escaped(plot.x_title));
  svg += fmt::format("<text transform=\"translate(12 {}) rotate(-90)\">{}</text>\n", (kTop + kBottom) / 2,
                     escaped(plot.y_title));
  for (const Line& line : plot.lines) svg += line_svg(line, across, up);
  return svg + "</svg>\n";
}

}  // namespace moekit::bench
