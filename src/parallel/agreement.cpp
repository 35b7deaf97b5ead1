#include "parallel/agreement.h"

#include <algorithm>
#include <map>
#include <sstream>

#include "layer/fail.h"
#include "layer/integer.h"

namespace moekit::parallel {
namespace {

// All ranks give as many bytes, and get them `stride` apart.
std::string gather(Transport& transport, const std::string& own, std::size_t stride) {
  const Site site{transport.device().value_or(Device::cpu())};
  Buffer sent(site.device, stride);
  const Buffer received(site.device, stride * transport.members.size);
  sent.fill(0);
  sent.upload(own.data(), own.size());
  std::string all(received.size(), '\0');
  const Transport::Call call(transport, site);
  transport.all_gather(site, sent.data(), received.data(), stride);
  received.download(all.data(), all.size());
  return all;
}

std::map<std::string, std::string> parse_facts(const std::string& text) {
  std::map<std::string, std::string> facts;
  std::istringstream fields(text);
  for (std::string name; std::getline(fields, name, '\0');) std::getline(fields, facts[name], '\0');
  return facts;
}

}  // namespace

std::vector<std::string> share(Transport& transport, const std::string& own) {
  const std::string texts = gather(transport, std::to_string(own.size()), kTransferUnit);
  std::vector<std::size_t> lengths;
  for (std::size_t start = 0; start < texts.size(); start += kTransferUnit) {
    lengths.push_back(std::stoull(texts.substr(start, kTransferUnit)));
  }
  const std::size_t stride = round_up(std::ranges::max(lengths), kTransferUnit);
  const std::string all = stride == 0 ? "" : gather(transport, own, stride);
  std::vector<std::string> each;
  each.reserve(lengths.size());
  for (const std::size_t length : lengths) each.push_back(all.substr(each.size() * stride, length));
  return each;
}

void require_agreement(Transport& transport, const Facts& facts) {
  std::string text;
  for (const auto& [name, value] : facts) text += fmt::format("{}{}{}{}", name, '\0', value, '\0');
  const std::vector<std::string> everyone = share(transport, text);
  const auto other =
      std::ranges::find_if(everyone, [&](const auto& theirs) { return theirs != everyone[0]; });
  if (other == everyone.end()) return;
  auto first = parse_facts(everyone[0]);
  auto theirs = parse_facts(*other);
  for (const auto& [name, value] : facts) {
    if (first[name] == theirs[name]) continue;
    fail("the ranks disagree on {}: rank 0 has {}, and rank {} has {}", name, first[name],
         other - everyone.begin(), theirs[name]);
  }
  fail("rank 0 and rank {} are at different points of the program", other - everyone.begin());
}

void together(Transport& transport, const std::function<void()>& step) {
  // A letter for the kind of error, then its message.
  std::string outcome;
  try {
    step();
  } catch (const InvalidInput& error) {
    outcome = fmt::format("i{}", error.what());
  } catch (const Unsupported& error) {
    outcome = fmt::format("u{}", error.what());
  } catch (const DeviceError& error) {
    outcome = fmt::format("d{}", error.what());
  }
  const std::vector<std::string> outcomes = share(transport, outcome);
  const auto failed = std::ranges::find_if_not(outcomes, &std::string::empty);
  if (failed == outcomes.end()) return;
  const bool alike = std::ranges::count(outcomes, *failed) == std::ssize(outcomes);
  const std::string message =
      alike ? failed->substr(1) : fmt::format("on rank {}: {}", failed - outcomes.begin(), failed->substr(1));
  if (failed->front() == 'i') throw InvalidInput(message);
  if (failed->front() == 'u') throw Unsupported(message);
  throw DeviceError(message);
}

}  // namespace moekit::parallel
