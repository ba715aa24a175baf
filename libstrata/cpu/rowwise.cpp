// Ops that take each row by itself, and have neither a matrix nor state.
#include "cpu/op.h"
#include "program/ngrams.h"

namespace strata::cpu {
namespace {

// A runner that calls visit(step, row, out) on every row.
template <class Visit>
Runner by_row(const strata_op& op, Visit visit) {
  return [&op, visit = std::move(visit)](const Step& step) {
    step.for_rows(op.out.width, [&](int row) { visit(step, row, at(op.out, row)); });
  };
}

// A bit for each group of experts that is out. A group counts as its two best ranks together.
uint32_t beaten_groups(const strata_op& op, auto rank_of) {
  const int groups = op.heads, size = op.in[0].width / groups;
  float totals[kMostGroups];
  for (int group = 0; group < groups; ++group) {
    float first = -INFINITY, second = -INFINITY;
    for (int i = 0; i < size; ++i) {
      const float rank = rank_of(group * size + i);
      second = std::max(second, std::min(first, rank));
      first = std::max(first, rank);
    }
    totals[group] = first + second;
  }
  uint32_t beaten = 0;
  for (int group = 0; group < groups; ++group) {
    uint32_t better = 0;
    for (int other = 0; other < groups; ++other)
      better += totals[other] > totals[group] || (totals[other] == totals[group] && other < group);
    beaten |= uint32_t(better >= op.key_heads) << group;
  }
  return beaten;
}

}  // namespace

Runner prepare_embed(const strata_op& op) {
  return by_row(op, [&op](const Step& step, int row, float* out) {
    const strata_weight& table = op.weights[0];
    quant::decode(table.format, row_of(table, step.span(row).tokens[step.position(row)]), table.columns, out);
    for_lanes(table.columns, [&](auto lanes) { lanes.set(out, lanes(out) * op.scale); });
    for (uint32_t i = table.columns; i < op.out.width; i += table.columns)
      std::copy_n(out, table.columns, out + i);
  });
}

Runner prepare_ngram_embed(const strata_op& op) {
  return by_row(op, [&op](const Step& step, int row, float* out) {
    const strata_weight& table = op.weights[0];
    each_ngram_entry(op, step.span(row).tokens, step.position(row), [&](uint32_t entry) {
      quant::decode(table.format, row_of(table, entry), table.columns,
                    std::exchange(out, out + table.columns));
    });
  });
}

Runner prepare_angles(const strata_op& op) {
  const std::vector<float> rates = widen(op.weights[0]), axes = widen(op.weights[1]);
  return by_row(op, [&op, rates, axes](const Step& step, int row, float* out) {
    const size_t place = row + (step.batch.row_spans[row] + 1) * STRATA_PAGE_TOKENS - op.step;
    const int periods = op.window ? step.position(row) / int(op.window) : 0;
    const float scale = op.scale * (1 + op.growth * std::log(float(1 + periods)));
    for (size_t i = 0; i < rates.size(); ++i) {
      const int position =
          axes.empty() ? step.position(row) - int(op.step) : step.batch.places[place].axes[int(axes[i])];
      const float angle = float(position) * rates[i];
      out[i] = scale * std::cos(angle);
      out[rates.size() + i] = scale * std::sin(angle);
    }
  });
}

Runner prepare_norm(const strata_op& op) {
  return by_row(op, [&op, weight = widen(op.weights[0])](const Step&, int row, float* out) {
    const int width = op.out.width / op.heads;
    for (uint32_t i = 0; i < op.out.width; i += width) {
      normalize(at(op.in[0], row) + i, &weight[i % weight.size()], width, op.epsilon, out + i);
    }
  });
}

Runner prepare_add(const strata_op& op) {
  return by_row(op, [&op, bias = widen(op.weights[0])](const Step&, int row, float* out) {
    const float* term = bias.empty() ? at(op.in[0], row) : bias.data();
    for_lanes(op.out.width, [&](auto lanes) { lanes.set(out, lanes(out) + lanes(term)); });
  });
}

Runner prepare_silu(const strata_op& op) {
  return by_row(op, [&op](const Step&, int row, float* out) {
    for_lanes(op.out.width, [&](auto lanes) {
      const Floats x = lanes(at(op.in[0], row));
      lanes.set(out, op.flags & STRATA_GELU ? gelu(x) : silu(x));
    });
  });
}

Runner prepare_multiply(const strata_op& op) {
  return by_row(op, [&op, weight = widen(op.weights[0])](const Step&, int row, float* out) {
    const float* factors = weight.empty() ? at(op.in[1], row) : weight.data();
    for_lanes(op.out.width, [&](auto lanes) { lanes.set(out, lanes(at(op.in[0], row)) * lanes(factors)); });
  });
}

Runner prepare_softcap(const strata_op& op) {
  return by_row(op, [&op](const Step&, int row, float* out) {
    for_lanes(op.out.width, [&](auto lanes) {
      lanes.set(out, (sigmoid(lanes(at(op.in[0], row)) * (2 / op.limit)) - 0.5f) * (2 * op.limit));
    });
  });
}

Runner prepare_rotate(const strata_op& op) {
  return by_row(op, [&op, norm = widen(op.weights[0])](const Step&, int row, float* out) {
    const int width = op.out.width / op.heads, pairs = op.in[1].width / 2;
    const float *cos = at(op.in[1], row), *sin = cos + pairs, *in = at(op.in[0], row);
    for (uint32_t head = 0; head < op.heads; ++head, in += op.in[0].width / op.heads, out += width) {
      if (norm.empty()) {
        std::copy_n(in, width, out);
      } else {
        normalize(in, norm.data(), width, op.epsilon, out);
      }
      auto turn = [&](int i, float& a, float& b) {
        const float x = a, y = b;
        a = x * cos[i] - y * sin[i];
        b = y * cos[i] + x * sin[i];
      };
      if (op.flags & STRATA_ADJACENT) {
        for (int i = 0; i < pairs; ++i) turn(i, out[2 * i], out[2 * i + 1]);
      } else {
        for (int i = 0; i < pairs; ++i) turn(i, out[i], out[pairs + i]);
      }
    }
  });
}

Runner prepare_route(const strata_op& op) {
  return by_row(op, [&op, bias = widen(op.weights[0])](const Step&, int row, float* ids) {
    const float* scores = at(op.in[0], row);
    const int used = op.out.width / 2;
    const bool sigmoids = op.flags & STRATA_SIGMOID;
    auto rank_of = [&](int expert) {
      return sigmoids ? sigmoid(scores[expert]) + (bias.empty() ? 0 : bias[expert]) : scores[expert];
    };
    const uint32_t beaten = op.flags & STRATA_IN_GROUPS ? beaten_groups(op, rank_of) : 0;
    float* best = ids + used;  // kept in falling order
    for (int expert = 0; expert < int(op.in[0].width); ++expert) {
      const bool is_out = beaten && (beaten >> expert / (op.in[0].width / op.heads) & 1);
      const float rank = is_out ? -INFINITY : rank_of(expert);
      int place = std::min(expert, used);
      for (; place > 0 && rank > best[place - 1]; --place) {
        if (place < used) {
          best[place] = best[place - 1];
          ids[place] = ids[place - 1];
        }
      }
      if (place < used) {
        best[place] = rank;
        ids[place] = float(expert);
      }
    }
    float total = sigmoids ? 1e-20f : 0;
    for (int i = used - 1; i >= 0; --i)
      total += best[i] = sigmoids ? sigmoid(scores[int(ids[i])]) : std::exp(best[i] - best[0]);
    for (int i = 0; i < used; ++i) best[i] *= op.scale / total;
  });
}

Runner prepare_hyper_mix(const strata_op& op) {
  return by_row(op, [&op](const Step&, int row, float* out) {
    const float *streams = at(op.in[0], row), *gates = at(op.in[1], row);
    const float share = float(op.out.width) / float(op.in[0].width);
    for_lanes(op.out.width, [&](auto lanes) {
      Floats total{};
      for (uint32_t i = 0; i < op.in[0].width; i += op.out.width) {
        total = fma(lanes(streams + i), sigmoid(lanes(gates + i)), total);
      }
      lanes.set(out, total * share);
    });
  });
}

Runner prepare_hyper_write(const strata_op& op) {
  return by_row(op, [&op](const Step&, int row, float* out) {
    const float* block = at(op.in[0], row);
    for (uint32_t stream = 0; stream < op.in[1].width; ++stream, out += op.in[0].width) {
      const Floats gain = splat<Floats>(2 * sigmoid(at(op.in[1], row)[stream]));
      for_lanes(op.in[0].width, [&](auto lanes) { lanes.set(out, fma(gain, lanes(block), lanes(out))); });
    }
  });
}

Runner prepare_match_gate(const strata_op& op) {
  return by_row(op, [&op](const Step&, int row, float* out) {
    const int width = op.in[2].width;
    for (uint32_t i = 0; i < op.out.width; i += width) {
      const float match = dot(at(op.in[0], row) + i, at(op.in[1], row) + i, width) / std::sqrt(float(width));
      const float root = std::sqrt(std::max(std::abs(match), op.epsilon));
      const float gain = sigmoid(match == 0 ? 0 : std::copysign(root, match));
      for_lanes(width, [&](auto lanes) { lanes.set(out + i, lanes(at(op.in[2], row)) * gain); });
    }
  });
}

Runner prepare_join(const strata_op& op) {
  if (op.weights[0].count) {
    return by_row(op, [&op, columns = widen(op.weights[0])](const Step&, int row, float* out) {
      const int first = op.in[0].width;
      for (const float listed : columns) {
        const int column = int(listed);
        *out++ = column < first ? at(op.in[0], row)[column] : at(op.in[1], row)[column - first];
      }
    });
  }
  return by_row(op, [&op](const Step&, int row, float* out) {
    for (uint32_t part = op.in[1].width / op.heads, i = 0; i < op.in[1].width; i += part) {
      out = std::copy_n(at(op.in[1], row) + i, part, std::copy_n(at(op.in[0], row), op.in[0].width, out));
    }
  });
}

Runner prepare_gather(const strata_op& op) {
  return by_row(op, [&op](const Step& step, int row, float* out) {
    const int width = op.in[0].width, joined = op.out.width / width;
    const int first = step.batch.output_rows[row] + 1 - joined;
    for (int i = 0; i < joined; ++i) std::copy_n(at(op.in[0], first + i), width, out + i * width);
  });
}

}  // namespace strata::cpu
