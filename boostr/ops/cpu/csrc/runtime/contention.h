// Runs regions on fewer threads while other programs are using the cores.
//
// Threads meet at hundreds of barriers a token. Once the system takes a core from one of them, the
// others wait out a whole time slice at each, and the team is several times slower than one thread.
// So each thread measures how long it was kept off its core, and the team shrinks by what was lost.
#pragma once

#include <time.h>

#include <algorithm>
#include <cmath>

namespace boostr {

inline double seconds_of(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

// For the regions that one thread starts.
class Contention {
 public:
  int team_size(int wanted) const { return std::min(wanted, most_); }

  // Of a region of `size` threads: the time that it took, and their processor time in all.
  void note(int size, double elapsed, double running) {
    elapsed_ += elapsed;
    lost_ += std::max(size * elapsed - running - (size - 1) * kWakeUp, 0.0);
    if (elapsed_ < kWindow) return;
    const double cores_lost = lost_ / elapsed_;
    if (cores_lost > (size > 1 ? kTeamLoss : kLoneLoss)) {
      // Trying more threads costs a slow window, so each failure doubles the wait for the next try.
      if (size > 1) patience_ = std::min(2 * patience_, kMostPatience);
      most_ = std::max(size - static_cast<int>(std::ceil(cores_lost)), 1);
      calm_ = 0;
    } else if ((calm_ += elapsed_) >= patience_) {
      if (size < most_) patience_ = kWindow / 2;  // the whole team has run undisturbed
      most_ = kAll;
      calm_ = 0;
    }
    elapsed_ = lost_ = 0;
  }

 private:
  static constexpr int kAll = 1 << 30;
  static constexpr double kWindow = 0.05, kMostPatience = 1.6, kWakeUp = 2e-4;  // seconds
  // In cores. A lone thread that loses any time shows that there is no free core to try for.
  static constexpr double kTeamLoss = 0.45, kLoneLoss = 0.2;

  int most_ = kAll;
  double elapsed_ = 0, lost_ = 0, calm_ = 0, patience_ = kWindow / 2;
};

}  // namespace boostr
