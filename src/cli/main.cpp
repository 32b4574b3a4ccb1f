#include <cstdio>
#include <exception>
#include <new>

#include "base/log.h"
#include "cli/command.h"
#include "cli/command_line.h"
#include "cli/version.h"

namespace lockstep {

std::string_view program_version() { return LOCKSTEP_VERSION; }

}  // namespace lockstep

int main(int argc, char** argv) {
  // Scripts wait for lines of ours on a pipe.
  static_cast<void>(std::setvbuf(stdout, nullptr, _IOLBF, BUFSIZ));
  try {
    return lockstep::run_command_line({argv + 1, argv + argc});
  } catch (const lockstep::UsageError& error) {
    lockstep::log_line(std::string("error: ") + error.what());
    return lockstep::kUsageStatus;
  } catch (const std::bad_alloc&) {
    lockstep::log_line("error: out of memory");
  } catch (const std::exception& error) {
    lockstep::log_line(std::string("error: ") + error.what());
  }
  return 1;
}
