// Causal attention with rotary positions, one example and head at a time. No scores are stored.
//
// Tensors are [tokens, heads, width]. Token t sees the tokens from earliest[t] to t, which
// describes plain rows, packed rows and sliding windows alike.
#pragma once
#include "tiles.h"

constexpr Index MOST_QUERIES = 32, MOST_KEYS = 256;  // in a tile of scores
constexpr Index SCORE_ROW = MOST_KEYS + LINE;        // a power of two would crowd a few cache sets
constexpr float MASKED = -__builtin_inff();

// `_AttentionStruct` in ../kernels.py mirrors this, field for field.
struct Attention {
  Index tokens, heads, key_heads, width, angles;  // token t has row t % angles of cos and sin
  double scale;
  const float *queries, *keys, *values, *cos, *sin;
  const int32_t* earliest;
  float *outputs, *log_sums;
};

struct Gradients {
  const float* outputs;
  float *queries, *keys, *values;  // all three with a head for each query head
};

// One head of one example. Its copies are padded with zeros, and live in the thread's own space.
class Head {
 public:
  Head(const Attention& attention, Index first, Index stop, Index head)
      : a(attention), first(first), length(stop - first), head(head),
        padded(rounded_up(a.width, PANEL)), size(rounded_up(length, MOST_QUERIES) * padded),
        queries_at_once(length > 128 ? MOST_QUERIES : PANEL),
        next(thread_space(8 * size + MOST_QUERIES * (2 * SCORE_ROW + padded))) {}

  void forward() {
    const float* queries = rotated(own(a.queries), a.heads, a.scale);
    const float* keys = transposed(rotated(shared(a.keys), a.key_heads, 1));
    const float* values = copied(shared(a.values), a.key_heads);
    float *scores = take(MOST_QUERIES * SCORE_ROW), *sums = take(MOST_QUERIES * padded);
    for (Index q = 0; q < length; q += queries_at_once) {
      const Index rows = least(queries_at_once, length - q);
      float largest[MOST_QUERIES], total[MOST_QUERIES];
      for (Index r = 0; r < rows; ++r) largest[r] = MASKED, total[r] = 0;
      memset(sums, 0, 4 * queries_at_once * padded);
      for (Index k = earliest(q) / PANEL * PANEL; k < q + rows; k += MOST_KEYS) {
        const Index seen = least(MOST_KEYS, q + rows - k), columns = rounded_up(seen, PANEL);
        dots(queries, q, rows, keys, k, columns, scores);
        for (Index r = 0; r < rows; ++r) {
          float* row = scores + r * SCORE_ROW;
          if (mask(row, q + r, k, columns))
            soften(row, columns, largest[r], total[r], sums + r * padded);
          else
            memset(row, 0, 4 * columns);
        }
        add({scores, SCORE_ROW, 1}, values + k * padded, sums, rows, seen);
      }
      for (Index r = 0; r < rows; ++r) {
        float* output = own(a.outputs) + (q + r) * a.heads * a.width;
        each_vector(a.width, [&](Index i, Index n) {
          store(output + i, load(sums + r * padded + i) / total[r], n);
        });
        log_sum(q + r) = largest[r] + __builtin_logf(total[r]);
      }
    }
  }

  void backward(const Gradients& gradients) {
    const Index stride = a.heads * a.width;
    const float* queries = rotated(own(a.queries), a.heads, a.scale);
    const float *keys = rotated(shared(a.keys), a.key_heads, 1), *keys_across = transposed(keys);
    const float* values_across = transposed(copied(shared(a.values), a.key_heads));
    const float* incoming = copied(own(gradients.outputs), a.heads);
    float *grad_keys = zeros(size), *grad_values = zeros(size);
    float *weights = take(MOST_QUERIES * SCORE_ROW), *grad_scores = take(MOST_QUERIES * SCORE_ROW);
    float* grad_queries = take(MOST_QUERIES * padded);
    for (Index q = 0; q < length; q += queries_at_once) {
      const Index rows = least(queries_at_once, length - q);
      float expected[MOST_QUERIES];  // each row's mean gradient of a weight, under its weights
      for (Index r = 0; r < rows; ++r) {
        const float *gradient = incoming + (q + r) * padded;
        const float *output = own(a.outputs) + (q + r) * stride;
        Floats sum{};
        each_vector(a.width, [&](Index i, Index n) {
          sum += load(gradient + i) * load(output + i, n);
        });
        expected[r] = sum_of(sum);
      }
      memset(grad_queries, 0, 4 * queries_at_once * padded);
      for (Index k = earliest(q) / PANEL * PANEL; k < q + rows; k += MOST_KEYS) {
        const Index seen = least(MOST_KEYS, q + rows - k), columns = rounded_up(seen, PANEL);
        dots(queries, q, rows, keys_across, k, columns, weights);
        dots(incoming, q, rows, values_across, k, columns, grad_scores);
        for (Index r = 0; r < rows; ++r) {
          float *row = weights + r * SCORE_ROW, *gradient = grad_scores + r * SCORE_ROW;
          const float offset = log_sum(q + r);
          mask(row, q + r, k, columns);
          for (Index c = 0; c < columns; c += LANES) {
            const Floats weight = exponential(load(row + c) - offset);
            store(row + c, weight);
            store(gradient + c, weight * (load(gradient + c) - expected[r]));
          }
        }
        add({weights, 1, SCORE_ROW}, incoming + q * padded, grad_values + k * padded, seen, rows);
        add({grad_scores, 1, SCORE_ROW}, queries + q * padded, grad_keys + k * padded, seen, rows);
        add({grad_scores, SCORE_ROW, 1}, keys + k * padded, grad_queries, rows, seen);
      }
      for (Index r = 0; r < rows; ++r)
        rotate_back(grad_queries + r * padded, q + r, a.scale, own(gradients.queries));
    }
    for (Index t = 0; t < length; ++t) {
      rotate_back(grad_keys + t * padded, t, 1, own(gradients.keys));
      memcpy(own(gradients.values) + t * stride, grad_values + t * padded, 4 * a.width);
    }
  }

 private:
  const Attention a;
  const Index first, length, head, padded, size, queries_at_once;
  float* next;

  template <class Float>
  Float* own(Float* tensor) const { return tensor + (first * a.heads + head) * a.width; }

  const float* shared(const float* tensor) const {
    return tensor + (first * a.key_heads + head / (a.heads / a.key_heads)) * a.width;
  }

  Index earliest(Index t) const { return a.earliest[first + t] - first; }
  Index angle(Index t) const { return (first + t) % a.angles * a.width; }
  float& log_sum(Index t) const { return a.log_sums[head * a.tokens + first + t]; }
  float* take(Index count) { return (next += count) - count; }
  float* zeros(Index count) { return (float*)memset(take(count), 0, 4 * count); }

  float* copied(const float* from, Index heads) {
    float* copy = zeros(size);
    for (Index t = 0; t < length; ++t)
      memcpy(copy + t * padded, from + t * heads * a.width, 4 * a.width);
    return copy;
  }

  float* rotated(const float* from, Index heads, float factor) {
    float* copy = zeros(size);
    const Index half = a.width / 2;
    for (Index t = 0; t < length; ++t) {
      const float *x = from + t * heads * a.width, *cos = a.cos + angle(t), *sin = a.sin + angle(t);
      float* to = copy + t * padded;
      each_vector(half, [&](Index i, Index n) {
        const Index j = half + i;
        const Floats low = load(x + i, n), high = load(x + j, n);
        store(to + i, (low * load(cos + i, n) - high * load(sin + i, n)) * factor, n);
        store(to + j, (high * load(cos + j, n) + low * load(sin + j, n)) * factor, n);
      });
    }
    return copy;
  }

  void rotate_back(const float* x, Index t, float factor, float* tensor) const {
    const Index half = a.width / 2;
    const float *cos = a.cos + angle(t), *sin = a.sin + angle(t);
    float* to = tensor + t * a.heads * a.width;
    each_vector(half, [&](Index i, Index n) {
      const Index j = half + i;
      const Floats low = load(x + i, n), high = load(x + j, n);
      store(to + i, (low * load(cos + i, n) + high * load(sin + j, n)) * factor, n);
      store(to + j, (high * load(cos + j, n) - low * load(sin + i, n)) * factor, n);
    });
  }

  // As [tokens / PANEL, padded width, PANEL].
  float* transposed(const float* rows) {
    float* panels = take(size);
    for (Index start = 0; start < length; start += PANEL)
      for (Index i = 0; i < a.width; ++i)
        for (Index t = 0; t < PANEL; ++t)
          panels[start * padded + i * PANEL + t] = rows[(start + t) * padded + i];
    return panels;
  }

  void dots(const float* rows, Index q, Index count, const float* panels, Index k, Index columns,
            float* result) const {
    multiply({rows + q * padded, padded, 1}, {panels + k * padded, PANEL, padded * PANEL}, result,
             SCORE_ROW, count, columns, a.width, false);
  }

  void add(Left weights, const float* rows, float* sums, Index count, Index depth) const {
    multiply(weights, {rows, padded, PANEL}, sums, padded, count, padded, depth, true);
  }

  // Hides from query q the keys that it may not see, of those from k on. Says if any is left.
  bool mask(float* scores, Index q, Index k, Index columns) const {
    const Index start = least(most(earliest(q) - k, 0), columns);
    const Index stop = least(most(q + 1 - k, 0), columns);
    for (Index c = 0; c < start; ++c) scores[c] = MASKED;
    for (Index c = stop; c < columns; ++c) scores[c] = MASKED;
    return start < stop;
  }

  // Turns scores into weights, relative to the largest so far, and rescales the earlier sums to it.
  void soften(float* scores, Index columns, float& largest, float& total, float* sums) const {
    Floats peaks = all(largest), added{};
    for (Index c = 0; c < columns; c += LANES)
      peaks = load(scores + c) > peaks ? load(scores + c) : peaks;
    const float peak = largest_of(peaks);
    for (Index c = 0; c < columns; c += LANES) {
      store(scores + c, exponential(load(scores + c) - peak));
      added += load(scores + c);
    }
    if (total != 0 && peak != largest) {
      const Floats factor = exponential(all(largest - peak));
      for (Index i = 0; i < padded; i += LANES) store(sums + i, load(sums + i) * factor);
      total *= factor[0];
    }
    largest = peak, total += sum_of(added);
  }
};

// No two heads write to the same place, so the result does not depend on which thread takes which.
template <class Visit>
INLINE void each_head(Index threads, const Attention& a, Visit visit) {
  std::vector<Index> starts;
  for (Index t = 0; t < a.tokens; ++t)
    if (a.earliest[t] == t) starts.push_back(t);
  const Index tasks = starts.size() * a.heads;
  starts.push_back(a.tokens);
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (Index task = 0; task < tasks; ++task)
    visit(Head(a, starts[task / a.heads], starts[task / a.heads + 1], task % a.heads));
}

extern "C" void attend(Index threads, const Attention* a) {
  each_head(threads, *a, [](Head head) { head.forward(); });
}

extern "C" void attend_backward(Index threads, const Attention* a, const float* grad_outputs,
                                float* grad_queries, float* grad_keys, float* grad_values) {
  const Gradients gradients{grad_outputs, grad_queries, grad_keys, grad_values};
  each_head(threads, *a, [&](Head head) { head.backward(gradients); });
}

// Fills `earliest` from a mask of [rows, length, length]. Returns 1 if that cannot describe it.
extern "C" int read_mask(Index, Index rows, Index length, const char* mask, int32_t* earliest) {
  for (Index token = 0; token < rows * length; ++token, mask += length) {
    const Index own = token % length;
    const char* seen = (const char*)memchr(mask, 1, own + 1);
    if (!seen || memchr(seen, 0, mask + own + 1 - seen)) return 1;
    if (memchr(mask + own + 1, 1, length - own - 1)) return 1;
    earliest[token] = token - own + (seen - mask);
    if (token && earliest[token] < earliest[token - 1]) return 1;
  }
  return 0;
}
