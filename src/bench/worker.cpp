#include "bench/worker.h"

#include "bench/child_process.h"
#include "bench/json.h"
#include "layer/fail.h"

namespace moekit::bench {
namespace {

using models::JsonField;

constexpr std::chrono::milliseconds kTick{250};

// A message is an object with one key, which says what it holds.
void work(const Request& request, const Settled& settled, const ChildProcess::Send& send) {
  const auto tell = [&](const char* key, const Json::Value& content) {
    Json::Value message;
    message[key] = content;
    send(json_text(message));
  };
  const auto tell_step = [&](const Step& step) {
    Json::Value json;
    json["action"] = step.action;
    json["rows"] = Json::UInt64{step.rows};
    json["limit_s"] = step.limit_s;
    tell("step", json);
  };
  try {
    run_benchmark(request,
                  {.on_outline = [&](const Run& run) { tell("outline", to_json(run)); },
                   .on_ceilings = [&](const Ceilings& ceilings) { tell("ceilings", to_json(ceilings)); },
                   .on_row = [&](const Row& row) { tell("row", to_json(row)); },
                   .on_step = tell_step},
                  settled);
  } catch (const InvalidInput& error) {
    tell("bad_input", error.what());
  } catch (const Unsupported& error) {
    tell("unsupported", error.what());
  } catch (const std::exception& error) {
    tell("error", error.what());
  }
}

class Supervisor {
 public:
  Supervisor(const Request& request, const Listener& listener, const std::function<void()>& on_wait)
      : request_(request), listener_(listener), on_wait_(on_wait) {}

  void run() {
    while (!done()) {
      // Each worker settles something, since one that cannot even start loses all that is left.
      step_ = {.action = "starting the worker", .rows = rows_.size() - settled_.rows};
      const std::string cause = follow_worker();
      if (rows_.empty()) throw Error(cause);
      if (!done()) give_up_step(fmt::format("while {}: {}", step_.action, cause));
    }
  }

 private:
  [[nodiscard]] bool done() const { return !rows_.empty() && settled_.rows == rows_.size(); }

  // Returns what stopped it.
  std::string follow_worker() {
    ChildProcess child([&](const ChildProcess::Send& send) { work(request_, settled_, send); });
    // Counted in ticks, so that time spent suspended is no hang.
    std::chrono::duration<double> waited{};
    while (true) {
      if (const std::optional<std::string> text = child.receive(kTick)) {
        waited = {};
        if (const auto error = take(JsonField::parse(*text, "the worker's message"))) return *error;
      } else if (child.ended()) {
        return "the process " + child.finish();
      } else if (waited += kTick; step_.limit_s > 0 && waited.count() >= step_.limit_s) {
        return fmt::format("it hung, and was stopped after {:.3g} s (--timeout)", waited.count());
      } else {
        on_wait_();
      }
    }
  }

  // Returns the worker's error, if the message is one.
  std::optional<std::string> take(const JsonField& message) {
    const std::string key = message.keys().at(0);
    const JsonField content = message[key];
    if (key == "step") {
      step_ = {content["action"].text(), static_cast<std::size_t>(content["rows"].count()),
               content["limit_s"].number()};
      listener_.on_step(step_);
    } else if (key == "outline") {
      if (!rows_.empty()) return std::nullopt;
      const Run outline = parse_run(content);
      rows_ = outline.rows;
      step_.rows = rows_.size();
      listener_.on_outline(outline);
    } else if (key == "ceilings") {
      settle(parse_ceilings(content));
    } else if (key == "row") {
      settle(parse_row(content));
    } else if (key == "bad_input" || (key == "unsupported" && rows_.empty())) {
      throw InvalidInput(content.text());
    } else {
      return content.text();
    }
    return std::nullopt;
  }

  void settle(const Ceilings& ceilings) {
    settled_.ceilings = true;
    listener_.on_ceilings(ceilings);
  }

  void settle(const Row& row) {
    ++settled_.rows;
    step_.rows = 0;
    listener_.on_row(row);
  }

  void give_up_step(const std::string& reason) {
    if (!settled_.ceilings) settle(Ceilings{.missing = "failed " + reason});
    for (std::size_t lost = step_.rows; lost > 0; --lost) {
      Row row = rows_[settled_.rows];
      row.status = Status::failed;
      row.reason = reason;
      settle(row);
    }
  }

  const Request& request_;
  const Listener& listener_;
  const std::function<void()>& on_wait_;
  // The outline's. Empty until it has come.
  std::vector<Row> rows_;
  Settled settled_;
  Step step_;
};

}  // namespace

void run_in_worker(const Request& request, const Listener& listener, const std::function<void()>& on_wait) {
  Supervisor(request, listener, on_wait).run();
}

}  // namespace moekit::bench
