#pragma once

#include <stdexcept>

namespace moekit {

// Base of everything that moekit throws. The message names the cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// An argument or a file breaks a rule.
class InvalidInput : public Error {
 public:
  using Error::Error;
};

// The request is valid, but no kernel of this build can run it on this device.
class Unsupported : public Error {
 public:
  using Error::Error;
};

// The device or its driver reported a failure.
class DeviceError : public Error {
 public:
  using Error::Error;
};

}  // namespace moekit
