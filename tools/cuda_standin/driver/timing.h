// How long copies and kernels take. Each call returns a wait, for the stream's thread to run.
#pragma once
#include <functional>

#include "cards.h"

// In the order of RESOURCES in controls.py. A card has one of each.
enum Resource { UP, DOWN, PEER, KERNELS, RESOURCE_COUNT };

// Takes the settings as they are now, so that they apply to the work queued under them.
std::function<void()> occupy(Card* card, Resource resource, size_t bytes);
bool copies_are_skipped();
