// For each "DTYPE OP" on the standard input, prints the checksum of a fold of the file's thirds.
#include <fstream>
#include <iostream>
#include <iterator>
#include <string>

#include "reduce/reduce.h"

int main(int, char** arguments) {
  namespace reduce = commcheck::reduce;
  std::ifstream file(arguments[1], std::ios::binary);
  const std::string data(std::istreambuf_iterator<char>(file), {});
  const size_t size = data.size() / 3;
  std::cout << reduce::variants().front() << '\n';
  for (std::string dtype, op, out(size, 0); std::cin >> dtype >> op;) {
    uint32_t operand = 0, result = 0;
    const reduce::Source sources[] = {{&data[0]}, {&data[size], &operand}, {&data[2 * size]}};
    reduce::fold(*reduce::find_kernel(dtype, op), sources, 3, {out.data(), &result}, size);
    std::cout << operand << ' ' << result << '\n';
  }
}
