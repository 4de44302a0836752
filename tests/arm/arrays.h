// A driver's arrays, which conftest.py leaves and finds in the current folder.
#pragma once

#include <cstdint>
#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

template <typename T>
struct Array {
  std::vector<int64_t> shape;
  std::vector<T> values;

  // A file holds the size of a value, the number of axes, the shape, and then the values.
  explicit Array(const std::string& name) {
    std::ifstream file(name + ".in", std::ios::binary);
    int64_t header[2] = {}, count = 1;
    file.read(reinterpret_cast<char*>(header), sizeof header);
    if (header[0] != sizeof(T)) throw std::runtime_error(name + " is missing or has another type");
    shape.resize(header[1]);
    file.read(reinterpret_cast<char*>(shape.data()), shape.size() * sizeof(int64_t));
    for (int64_t size : shape) count *= size;
    values.resize(count);
    file.read(reinterpret_cast<char*>(values.data()), count * sizeof(T));
  }

  // Where an index on the first axis begins. Null if the array is empty.
  const T* at(int64_t index = 0) const {
    return values.empty() ? nullptr : values.data() + (index ? index * values.size() / shape[0] : 0);
  }
};

template <typename T>
void save(const std::string& name, const std::vector<T>& values) {
  std::ofstream(name + ".out", std::ios::binary)
      .write(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T));
}
