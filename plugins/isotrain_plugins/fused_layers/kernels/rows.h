// RMS normalisation and the gated activation, each in one pass over its rows.
#pragma once
#include "vectors.h"

// Calls visit(part, first, stop). The parts, and so every sum's order, follow from `threads` alone.
template <class Visit>
INLINE void each_part(Index threads, Index size, Visit visit) {
#pragma omp parallel for num_threads(threads)
  for (Index part = 0; part < threads; ++part)
    visit(part, size * part / threads, size * (part + 1) / threads);
}

INLINE float inverse_rms(const float* x, Index width, float epsilon) {
  Floats squares{};
  each_vector(width, [&](Index i, Index n) { squares += load(x + i, n) * load(x + i, n); });
  return 1 / __builtin_sqrtf(sum_of(squares) / width + epsilon);
}

extern "C" void norm(Index threads, Index rows, Index width, double epsilon, const float* inputs,
                     const float* weight, float* outputs) {
  each_part(threads, rows, [=](Index, Index first, Index stop) {
    for (Index row = first; row < stop; ++row) {
      const float* x = inputs + row * width;
      const float inverse = inverse_rms(x, width, epsilon);
      each_vector(width, [&](Index i, Index n) {
        store(outputs + row * width + i, load(x + i, n) * inverse * load(weight + i, n), n);
      });
    }
  });
}

// Turns the outputs' gradient into the inputs', in place, and adds `residual` unless it is null.
// Each thread adds to its own row of `grad_weight`, unless that is null.
extern "C" void norm_backward(Index threads, Index rows, Index width, double epsilon,
                              const float* inputs, const float* weight, const float* residual,
                              float* gradients, float* grad_weight) {
  each_part(threads, rows, [=](Index part, Index first, Index stop) {
    float* own = grad_weight ? grad_weight + part * width : nullptr;
    for (Index row = first; row < stop; ++row) {
      const float* x = inputs + row * width;
      float* gradient = gradients + row * width;
      const float inverse = inverse_rms(x, width, epsilon);
      Floats along{};
      each_vector(width, [&](Index i, Index n) {
        const Floats product = load(gradient + i, n) * (load(x + i, n) * inverse);
        if (own) store(own + i, load(own + i, n) + product, n);
        along += product * load(weight + i, n);
      });
      const float mean = sum_of(along) / width;
      each_vector(width, [&](Index i, Index n) {
        const Floats unit = load(x + i, n) * inverse;
        Floats result = (load(gradient + i, n) * load(weight + i, n) - unit * mean) * inverse;
        if (residual) result += load(residual + row * width + i, n);
        store(gradient + i, result, n);
      });
    }
  });
}

template <class Visit>
INLINE void each_vector_in_parallel(Index threads, Index size, Visit visit) {
  each_part(threads, size, [=](Index, Index first, Index stop) {
    each_vector(stop - first, [&](Index i, Index n) { visit(first + i, n); });
  });
}

INLINE Floats sigmoid(Floats x) { return 1 / (1 + exponential(-x)); }

extern "C" void swiglu(Index threads, Index size, const float* gates, const float* ups,
                       float* outputs) {
  each_vector_in_parallel(threads, size, [=](Index i, Index n) {
    const Floats gate = load(gates + i, n);
    store(outputs + i, gate * sigmoid(gate) * load(ups + i, n), n);
  });
}

// In place, `gates` and `ups` become their gradients, and `gradients` the outputs.
extern "C" void swiglu_backward(Index threads, Index size, float* gates, float* ups,
                                float* gradients) {
  each_vector_in_parallel(threads, size, [=](Index i, Index n) {
    const Floats gate = load(gates + i, n), up = load(ups + i, n);
    const Floats gradient = load(gradients + i, n);
    const Floats open = sigmoid(gate), silu = gate * open;
    store(gates + i, gradient * up * (open + silu * (1 - open)), n);
    store(ups + i, gradient * silu, n);
    store(gradients + i, silu * up, n);
  });
}
