// The few calls of NVIDIA's driver that describe a machine: one with a GB10, and a driver too old for any build.
#include <cstring>

namespace {

int give(int* place, int value) {
  *place = value;
  return 0;
}

}  // namespace

extern "C" {

int cuDriverGetVersion(int* version) { return give(version, 11040); }
int cuInit(unsigned /*flags*/) { return 0; }
int cuDeviceGetCount(int* count) { return give(count, 1); }
int cuDeviceGet(int* device, int ordinal) { return give(device, ordinal); }
int cuDeviceGetAttribute(int* value, int attribute, int /*device*/) { return give(value, attribute == 75 ? 12 : 1); }

int cuDeviceGetName(char* name, int size, int /*device*/) {
  std::strncpy(name, "NVIDIA GB10", size);
  return 0;
}
}
