#include "bench/report.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "bench/plot.h"

namespace moekit::bench {
namespace {

constexpr int kColours = 8;

constexpr std::string_view kStyle = R"(
:root { color-scheme: light dark; --ink: #1c2330; --soft: #5b6575; --rule: #dde1e8; --page: #fff; --bad: #b3261e }
@media (prefers-color-scheme: dark) {
  :root { --ink: #e6e9ef; --soft: #a0a9b8; --rule: #333a47; --page: #14181f; --bad: #ff8a80 } }
body { font: 15px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--page);
  max-width: 1320px; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h1 { font-size: 1.35em; margin: 0 0 .3em } h2 { font-size: 1.1em; margin: 1.5em 0 .4em }
p { margin: .15em 0; color: var(--soft) } .failed, .warning { color: var(--bad) } .skipped { color: var(--soft) }
.plots { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(100%, 440px), 1fr)); gap: 0 2em }
svg { width: 100%; max-width: 760px }
text { font-size: 12px; fill: var(--soft); text-anchor: middle } .end { text-anchor: end }
.grid { stroke: var(--rule) } .frame { stroke: var(--soft); fill: none }
.line polyline { fill: none; stroke: var(--c); stroke-width: 2 } .line circle { fill: var(--c) }
.line:hover polyline { stroke-width: 4 }
.other { --c: #9aa3b2; opacity: .45 } .roof { --c: var(--ink) } .roof polyline { stroke-dasharray: 6 4; stroke-width: 1.3 }
.c0 { --c: #1f77d0 } .c1 { --c: #e8710a } .c2 { --c: #12a06a } .c3 { --c: #d23f6c }
.c4 { --c: #8e5fd9 } .c5 { --c: #b59a00 } .c6 { --c: #1fb0c8 } .c7 { --c: #9c6644 }
.legend { display: flex; flex-wrap: wrap; gap: .1em 1.3em; font-size: .9em; margin-top: .5em }
.legend i { display: inline-block; width: 1.2em; margin-right: .4em; vertical-align: middle; border-top: 3px solid var(--c) }
.legend .roof { border-top: 2px dashed var(--c) }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-size: .88em; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { padding: .25em .65em; text-align: right; white-space: nowrap; border-bottom: 1px solid var(--rule) }
.text { text-align: left } .wrap { text-align: left; white-space: normal } .best { font-weight: 600 }
.bar { display: flex; width: 11em; height: .85em } .bar i { background: var(--c) }
)";

// One layer and tactic, across the token counts.
struct Series {
  std::string name{};
  std::vector<const Row*> rows{};
  // The sum of the logarithms of its times against the best.
  double lag = 0;
  std::string style{};
};

std::string full_name(const Run& run, const Row& row, const std::string& name) {
  const std::string variant = run.variant_of(row);
  return variant.empty() ? name : variant + ", " + name;
}

// Fastest first. Only the first few get a colour.
std::vector<Series> series_of(const Run& run) {
  std::map<std::string, Series> by_name;
  for (const std::vector<const Row*>& ranking : run.rankings()) {
    for (const Row* row : ranking) {
      const std::string name = full_name(run, *row, row->tactic);
      Series& series = by_name[name];
      series.name = name;
      series.rows.push_back(row);
      series.lag += std::log(row->timing->median_us / ranking.front()->timing->median_us);
    }
  }
  std::vector<Series> all;
  all.reserve(by_name.size());
  for (auto& [name, series] : by_name) all.push_back(std::move(series));
  std::ranges::stable_sort(
      all, {}, [](const Series& series) { return series.lag / static_cast<double>(series.rows.size()); });
  for (int index = 0; index < std::ssize(all); ++index)
    all[index].style = index < kColours ? fmt::format("c{}", index) : "other";
  return all;
}

template <typename PointOf>
void add_series(Plot& plot, const Run& run, const std::vector<Series>& all, const PointOf& point_of) {
  // NOLINTNEXTLINE(modernize-loop-convert): Clang 14 cannot parse libstdc++'s views::reverse.
  for (auto series = all.rbegin(); series != all.rend(); ++series) {
    Line& line = plot.lines.emplace_back(Line{series->style});
    for (const Row* row : series->rows) {
      Point point = point_of(*row);
      point.tip = fmt::format("{}\n{} tokens: {:.1f} µs, {:.4g} TFLOP/s, {:.1f} GB/s",
                              full_name(run, *row, kernel_label(*row)), row->tokens, row->timing->median_us,
                              row->tflops(), row->gb_per_s());
      if (point.x > 0 && point.y > 0) line.points.push_back(std::move(point));
    }
  }
}

std::string latency_plot(const Run& run, const std::vector<Series>& all) {
  Plot plot{.x_title = "tokens",
            .y_title = run.has_estimates() ? "estimated time (µs)" : "time (µs)",
            .lines = {{"roof"}}};
  for (const std::vector<const Row*>& ranking : run.rankings()) {
    const auto tokens = static_cast<double>(ranking.front()->tokens);
    plot.x_ticks.push_back(tokens);
    std::set<double> floors;
    for (const Row* row : ranking) {
      if (const auto roofline = run.roofline(*row)) floors.insert(roofline->floor_us);
    }
    if (!floors.empty())
      plot.lines.front().points.push_back(
          {tokens, *floors.begin(), fmt::format("floor: {:.1f} µs", *floors.begin())});
  }
  add_series(plot, run, all, [](const Row& row) {
    return Point{static_cast<double>(row.tokens), row.timing->median_us};
  });
  return plot_svg(plot);
}

std::string roofline_plot(const Run& run, const std::vector<Series>& all) {
  Plot plot{.x_title = "FLOPs for each byte", .y_title = "TFLOP/s"};
  add_series(plot, run, all, [](const Row& row) { return Point{row.flops / row.bytes, row.tflops()}; });
  std::set<double> intensities;
  for (const Line& line : plot.lines) {
    for (const Point& point : line.points) intensities.insert(point.x);
  }
  if (intensities.empty()) return "<p>No row multiplied anything.</p>\n";
  const double slope = run.ceilings.read_gb_per_s.value_or(0) / 1e3;
  const auto add_roof = [&](std::vector<Point> points) {
    plot.lines.insert(plot.lines.begin(), {"roof", std::move(points)});
  };
  const double left = *intensities.begin() / 1.5;
  const double right = *intensities.rbegin() * 1.5;
  if (slope > 0 && run.ceilings.tflops.empty()) add_roof({{left, left * slope}, {right, right * slope}});
  for (const auto& [type, rate] : run.ceilings.tflops) {
    if (slope == 0) break;
    const double ridge = rate / slope;
    const double start = std::min(left, ridge / 2);
    add_roof({{start, start * slope},
              {ridge, rate, fmt::format("{:.4g} TFLOP/s in {}", rate, type)},
              {std::max(right, 2 * ridge), rate}});
  }
  return plot_svg(plot);
}

std::string legend_entry(std::string_view style, std::string_view name) {
  return fmt::format("<span><i class=\"{}\"></i>{}</span>", style, escaped(name));
}

std::string plots(const Run& run) {
  const std::vector<Series> all = series_of(run);
  if (all.empty()) return "<p class=\"warning\">No row has a time, so there is nothing to plot.</p>\n";
  std::string legend;
  for (const Series& series : all) {
    if (series.style != "other") legend += legend_entry(series.style, series.name);
  }
  if (all.size() > kColours)
    legend += legend_entry("other", fmt::format("{} slower ones", all.size() - kColours));
  if (run.ceilings.read_gb_per_s) legend += legend_entry("roof", "what the ceilings allow");
  return fmt::format(
      "<div "
      "class=\"plots\"><section><h2>Latency</h2>\n{}</section><section><h2>Roofline</h2>\n{}</section></"
      "div>\n"
      "<div class=\"legend\">{}</div>\n",
      latency_plot(run, all), roofline_plot(run, all), legend);
}

// Stages of one name have one colour in all rows.
using StageStyles = std::map<std::string, std::string>;

std::string stage_bar(const Row& row, StageStyles& styles) {
  std::string parts;
  for (const Stage& stage : row.stages) {
    const std::string& style =
        styles.try_emplace(stage.name, fmt::format("c{}", styles.size() % kColours)).first->second;
    parts += fmt::format(R"(<i class="{}" style="flex:{:.0f}"></i>)", style, 1e3 * stage.time_us);
  }
  return fmt::format(R"(<div class="bar" title="{}">{}</div>)",
                     escaped(row.stages.empty() ? row.no_stages : stages_label(row)), parts);
}

std::string timed_cells(const Run& run, const Row& row, StageStyles& styles) {
  const Timing& timing = row.timing.value();
  const auto roofline = run.roofline(row);
  return fmt::format(
      R"(<td class="text">{}<td>{:.1f}{}<td>{}<td>{:.4g}<td>{:.1f}<td>{}<td>{}<td>{})",
      escaped(tuning_label(row)), timing.median_us, row.cold ? "" : " (warm)",
      timing.spread ? fmt::format("{:.1f}%", 100 * *timing.spread) : "–", row.tflops(), row.gb_per_s(),
      roofline
          ? fmt::format("{:.0f}% of {}", 100 * roofline->share, roofline->memory_bound ? "memory" : "compute")
          : "–",
      row.error ? fmt::format("{:.1e}", *row.error) : "–", stage_bar(row, styles));
}

std::string results_table(const Run& run) {
  StageStyles styles;
  std::string lines;
  const auto start_line = [&](const Row& row, std::string_view style, const std::string& rank) {
    lines += fmt::format("\n<tr class=\"{}\"><td>{}<td>{}<td class=\"text\">{}", style, row.tokens, rank,
                         escaped(full_name(run, row, kernel_label(row))));
  };
  for (const std::vector<const Row*>& ranking : run.rankings()) {
    for (std::size_t index = 0; index < ranking.size(); ++index) {
      start_line(*ranking[index], index == 0 && ranking.size() > 1 ? "best" : "", std::to_string(index + 1));
      lines += timed_cells(run, *ranking[index], styles);
    }
  }
  for (const Row& row : run.rows) {
    if (row.timing) continue;
    start_line(row, name_of(row.status), "–");
    lines += fmt::format(R"(<td class="wrap" colspan="8">{}: {})", name_of(row.status), escaped(row.reason));
  }
  std::string legend;
  for (const auto& [name, style] : styles) legend += legend_entry(style, name);
  return fmt::format(
      "<h2>Results</h2>\n<div class=\"legend\">{}</div><div class=\"scroll\"><table>\n"
      "<tr><th>tokens<th>rank<th class=\"text\">kernel<th class=\"text\">choice<th>{}time "
      "(µs)<th>spread<th>TFLOP/s<th>GB/s"
      "<th>roofline<th>error<th class=\"text\">stages{}\n</table></div>\n",
      legend.empty() ? "" : "Stages: " + legend, run.has_estimates() ? "estimated " : "", lines);
}

std::string settings_table(const Run& run) {
  std::string lines;
  for (const Json::Value* section : {&run.environment, &run.shape, &run.method}) {
    for (const std::string& key : section->getMemberNames()) {
      if (key == "description" || (*section)[key].isNull()) continue;
      lines += fmt::format("<tr><td class=\"text\">{}<td class=\"wrap\">{}\n", escaped(key),
                           escaped(printable((*section)[key])));
    }
  }
  return fmt::format(
      "<h2>Settings</h2>\n<details><summary>Environment, shape and "
      "method</summary><table>\n{}</table></details>\n",
      lines);
}

std::string warnings(const Run& run) {
  std::string text;
  if (run.has_estimates()) {
    text +=
        "<p class=\"warning\">These times and rates are estimates: one shard was measured, and the exchange "
        "is modelled.</p>\n";
  }
  if (!run.complete) text += "<p class=\"warning\">The run was cut short, so rows are missing.</p>\n";
  return text;
}

}  // namespace

std::string report_html(const Run& run) {
  const auto description = [](const Json::Value& section) {
    return escaped(printable(section["description"]));
  };
  return fmt::format(
      "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n"
      "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n"
      "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src "
      "'unsafe-inline'\">\n"
      "<title>moekit: {0}</title>\n<style>{1}</style>\n<h1>{0}</h1>\n<p>{2}</p>\n<p>{3}</p>\n<p>Ceilings: "
      "{4}</p>\n{5}{6}{7}{8}</html>\n",
      description(run.shape), kStyle, description(run.environment), description(run.method),
      escaped(run.ceilings.describe()), warnings(run), plots(run), results_table(run), settings_table(run));
}

}  // namespace moekit::bench
