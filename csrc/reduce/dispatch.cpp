#include <atomic>
#include <stdexcept>
#include <string>

#include "reduce/variant.h"

namespace commcheck::reduce {
namespace {

std::vector<const Variant*> supported() {
  std::vector<const Variant*> found;
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c")) {
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
      found.push_back(&kAvx512);
    }
    found.push_back(&kAvx2);
  }
#endif
  found.push_back(&kPortable);
  return found;
}

std::atomic<const Variant*> current{supported().front()};

Kernel::AddChecked find_add_checked([[maybe_unused]] std::string_view dtype) {
#if defined(__x86_64__)
  if (current == &kPortable || !__builtin_cpu_supports("vpclmulqdq")) return nullptr;
  if (dtype == "float32" || dtype == "complex64") return kAddCheckedFloat32;
  if (dtype == "float64" || dtype == "complex128") return kAddCheckedFloat64;
#endif
  return nullptr;
}

}  // namespace

std::optional<Kernel> find_kernel(std::string_view dtype, std::string_view op) {
  constexpr std::pair<std::string_view, Op> kOps[] = {{"sum", Op::kSum},
                                                      {"avg", Op::kAvg},
                                                      {"prod", Op::kProd},
                                                      {"min", Op::kMin},
                                                      {"max", Op::kMax}};
  for (const auto& [name, code] : kOps) {
    if (name != op) continue;
    Kernel kernel = current.load()->find(std::string(dtype).c_str(), code);
    if (code == Op::kSum || code == Op::kAvg) kernel.add_checked = find_add_checked(dtype);
    if (kernel.combine != nullptr) return kernel;
  }
  return std::nullopt;
}

std::vector<std::string_view> variants() {
  std::vector<std::string_view> names;
  for (const Variant* variant : supported()) names.push_back(variant->name);
  return names;
}

void use_variant(std::string_view name) {
  for (const Variant* variant : supported()) {
    if (name != variant->name) continue;
    current = variant;
    return;
  }
  throw std::invalid_argument("no reduction variant '" + std::string(name) + "' on this processor");
}

}  // namespace commcheck::reduce
