#pragma once

#include <cstddef>
#include <memory>

namespace moekit::cuda {

// Zeroed counters on a GPU. Making them disturbs no graph capture that is under way.
class Counters {
 public:
  Counters(int device_index, std::size_t count);

  [[nodiscard]] unsigned* data() const { return data_.get(); }

 private:
  struct Release {
    void operator()(unsigned* data) const;
  };

  std::unique_ptr<unsigned, Release> data_;
};

}  // namespace moekit::cuda
