// The numbers of a block's barriers. Number 0 is that of all its threads.
#pragma once

namespace tlt {

inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kMostServedGroups = 3;  ///< The producer's warpgroup has that many idle warps.
inline constexpr int kMostGroupsInTurn = 3;

inline constexpr int kConsumersBarrier = 1;
inline constexpr int kFollowerBarrier = 2;  ///< See `stagger_groups`.
inline constexpr int kLeaderBarrier = 3;
inline constexpr int kEmptyBarriers = 4;  ///< One for each warpgroup's staged stores.
inline constexpr int kFullBarriers = kEmptyBarriers + kMostServedGroups;
/// One for each warpgroup. See `alternate_groups`.
inline constexpr int kTurnBarriers = kFullBarriers + kMostServedGroups;

}  // namespace tlt
