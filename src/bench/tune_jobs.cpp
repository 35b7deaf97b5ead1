#include "bench/tune_jobs.h"

#include <algorithm>
#include <limits>
#include <map>

#include "layer/check.h"
#include "layer/fail.h"
#include "layer/projection.h"
#include "moekit/model.h"

namespace moekit::bench {
namespace {

void add_bucket(std::vector<int>& buckets, std::int64_t tokens) {
  const int bucket = bucket_tokens(bucket_index(tokens));
  const auto place = std::ranges::lower_bound(buckets, bucket);
  if (place == buckets.end() || *place != bucket) buckets.insert(place, bucket);
}

std::vector<int> buckets_of(const std::vector<std::int64_t>& tokens) {
  std::vector<int> buckets;
  for (const std::int64_t count : tokens) {
    check_range("--tokens", count, 1, std::numeric_limits<std::int32_t>::max());
    add_bucket(buckets, count);
  }
  for (int index = 0; tokens.empty() && index < kBucketCount; ++index)
    buckets.push_back(bucket_tokens(index));
  return buckets;
}

void require_no_shape(const ShapeRequest& request) {
  if (request.model || request.experts || request.top_k || request.hidden || request.inter ||
      request.tp != 1 || request.ep != 1 || request.layout != "default" || request.group_size ||
      request.zero_points) {
    fail(
        "--input gives the shapes, so of the options that describe a layer it takes only --format, "
        "--input-format, --io-type, --activation, --bias and --tokens");
  }
}

// A bad override is the command's fault, not each row's, so it throws here.
LayerKey overridden(LayerKey layer, const ShapeRequest& overrides) {
  if (overrides.format) {
    const Format format = parse_format(*overrides.format);
    layer.format = name_of(format);
    layer.input_format = name_of(format == Format::fp8 ? InputFormat::fp8_block : InputFormat::plain);
    if (!is_quantized(format)) layer.io_type = layer.format;
  }
  if (overrides.input_format) layer.input_format = name_of(parse_input_format(*overrides.input_format));
  if (overrides.io_type) layer.io_type = *overrides.io_type;
  if (overrides.activation) layer.activation = Activation::parse(*overrides.activation).name();
  return layer;
}

Shape shape_of(const LayerKey& layer, bool bias) {
  Shape shape{.spec = layer.spec(), .routed_ids = layer.total_experts, .bias = bias};
  const Format format = shape.spec->format;
  if (format == Format::int8 || format == Format::int4) shape.groups.group_size = usual_grid(format).columns;
  return shape;
}

}  // namespace

TuneJobs jobs_for(const ShapeRequest& request, const std::vector<std::int64_t>& tokens) {
  TuneJobs result{.jobs = {{resolve(request), buckets_of(tokens)}}, .untunable = {}};
  if (!request.model) return result;
  const Model model = load_model(*request.model);
  std::vector<MoeLayer> seen = {model.first_moe_layer()};
  for (const int index : model.moe_layers()) {
    if (std::ranges::count(seen, model.layer(index)) > 0) continue;
    seen.push_back(model.layer(index));
    ShapeRequest of_layer = request;
    of_layer.layer = index;
    const Shape shape = resolve(of_layer);
    const auto is_same = [&](const TuneJob& job) { return job.shape.spec == shape.spec; };
    if (std::ranges::none_of(result.jobs, is_same)) result.jobs.push_back({shape, buckets_of(tokens)});
  }
  return result;
}

TuneJobs jobs_in(const std::string& path, const ShapeRequest& overrides,
                 const std::vector<std::int64_t>& tokens) {
  require_no_shape(overrides);
  const std::vector<int> asked = buckets_of(tokens);
  TuneJobs result;
  std::map<LayerKey, std::size_t> indices;
  for (const ListedShape& listed : read_shapes(path)) {
    const LayerKey layer = overridden(listed.layer, overrides);
    try {
      if (listed.tokens == 0) fail("it has 0 tokens");
      if (!indices.contains(layer)) result.jobs.push_back({shape_of(layer, overrides.bias), {}});
    } catch (const InvalidInput& error) {
      result.untunable.push_back({listed.place, error.what()});
      continue;
    }
    TuneJob& job = result.jobs[indices.try_emplace(layer, result.jobs.size() - 1).first->second];
    job.places.push_back(listed.place);
    if (listed.tokens && tokens.empty()) {
      add_bucket(job.buckets, *listed.tokens);
    } else {
      job.buckets = asked;
    }
  }
  return result;
}

}  // namespace moekit::bench
