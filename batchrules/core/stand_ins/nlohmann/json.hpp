// functorch's headers include this library, and torch's wheels omit it. They use it only in inline
// functions that we never call, so these declarations are all they need. A real copy comes first.
#pragma once

#include <string>

namespace nlohmann {

struct json {
  json();
  template <class T>
  explicit json(const T&);
  static json parse(const std::string&);
  std::string dump() const;
  template <class T>
  T get() const;
};

}  // namespace nlohmann
