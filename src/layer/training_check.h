#pragma once

#include "moekit/training.h"

// As layer/check.h, for the arguments of a TrainingPlan.
namespace moekit {

void check_adapters(const LayerSpec& spec, const Adapters& adapters, int max_rank);
void check_saved(const void* saved);
void check_backward_batch(const LayerSpec& spec, const BackwardBatch& batch);
// The others have passed their checks.
void check_gradients(const ExpertWeights& weights, const Adapters& adapters, const BackwardBatch& batch,
                     const Gradients& gradients);

}  // namespace moekit
