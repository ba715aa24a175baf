// The functions of strata.h. No exception gets past them.
#include <array>
#include <set>

#include "base/failure.h"
#include "base/link.h"
#include "base/machine.h"
#include "engine/engine.h"
#include "engine/sized.h"
#include "program/ops.h"
#include "quant/decode.h"
#include "quant/encode.h"

using namespace strata;

namespace {

void require_given(const auto*... pointers) { require((pointers && ...), "an argument is NULL"); }

void require_blocks(uint32_t format, uint64_t count) {
  const quant::Geometry block = quant::geometry(format);
  require(block.weights, "format ", format, " is unknown");
  require(count % block.weights == 0, count, " weights are no whole number of blocks of ", block.weights);
}

// A caller's config and its devices, as this version knows them.
struct Config : strata_config {
  // With `takes_over`, each table is closed in the end, whatever is wrong with another.
  Config(const strata_config* given, bool takes_over) : strata_config(read_sized(given, "strata_config")) {
    require(device_count <= STRATA_MOST_DEVICES, "an engine takes at most two devices");
    std::exception_ptr failure;
    for (uint32_t i = 0; i < device_count; ++i) {
      try {
        const strata_device& device = own_devices[i] = read_sized(devices, "a strata_device", i);
        accelerators.push_back(
            {device.backend ? std::make_unique<Device>(*device.backend, takes_over) : nullptr,
             device.first_op, device.page_limit, device.expert_limit});
      } catch (...) {
        failure = std::current_exception();
      }
    }
    if (failure) std::rethrow_exception(failure);
    devices = own_devices.data();
  }

  std::array<strata_device, STRATA_MOST_DEVICES> own_devices;
  std::vector<Accelerator> accelerators;
};

}  // namespace

uint32_t strata_abi_version(void) { return STRATA_ABI_VERSION; }

strata_status strata_dequantize(uint32_t format, const void* blocks, uint64_t count, float* values,
                                strata_error* error) {
  return guard(error, [&] {
    if (count) require_given(blocks, values);
    require_blocks(format, count);
    quant::decode(format, static_cast<const uint8_t*>(blocks), count, values);
  });
}

strata_status strata_quantize(uint32_t format, const float* values, uint64_t count, void* blocks,
                              strata_error* error) {
  return guard(error, [&] {
    if (count) require_given(blocks, values);
    require_blocks(format, count);
    require(quant::encode(format, values, count, static_cast<uint8_t*>(blocks)), "format ", format,
            " has no encoder");
  });
}

strata_status strata_machine_describe(strata_machine* machine, strata_error* error) {
  return guard(error, [&] {
    strata_machine found{0, os::usable_cores(), os::usable_memory(), os::free_memory(), {}, 0};
    if (const auto bytes = os::free_commit()) found.free_commit = std::max<uint64_t>(*bytes, 1);
    std::string names;
    for (const std::string& build : os::cpu_builds()) names += (names.empty() ? "" : " ") + build;
    names.copy(found.cpu_builds, sizeof found.cpu_builds - 1);
    write_sized(machine, "strata_machine", found);
  });
}

strata_status strata_device_describe(const strata_device* device, strata_device_info* info,
                                     strata_error* error) {
  return guard(error, [&] {
    Pool pool(1);
    const strata_device given = read_sized(device, "strata_device");
    write_sized(info, "strata_device_info",
                (given.backend ? Device(*given.backend) : Device(given, pool.as_host())).describe());
  });
}

strata_status strata_device_measure_link(const strata_device* device, strata_link* link,
                                         strata_error* error) {
  return guard(error, [&] {
    Pool pool(1);
    const strata_device given = read_sized(device, "strata_device");
    write_sized(link, "strata_link",
                measure_link(given.backend ? Device(*given.backend) : Device(given, pool.as_host())));
  });
}

strata_status strata_program_measure(const strata_config* config, uint64_t* page_bytes,
                                     uint64_t* recurrent_bytes, strata_error* error) {
  return guard(error, [&] {
    require_given(page_bytes);
    require_given(recurrent_bytes);
    const Program program(read_sized(config, "strata_config"));
    std::set<uint32_t> named;
    uint32_t window = 0;
    for (const strata_op& op : program.ops()) window = std::max(window, state_need(op).window);
    for (const strata_op& op : program.ops()) {
      const StateNeed need = state_need(op);
      page_bytes[op.index] = recurrent_bytes[op.index] = 0;
      if (!op.state || named.insert(op.state).second)
        (need.paged && !need.window ? page_bytes : recurrent_bytes)[op.index] =
            need.padded_bytes() * (need.window ? pages_in_window(window) : 1);
    }
  });
}

strata_status strata_program_measure_step(const strata_config* given, strata_step_memory* memory,
                                          strata_error* error) {
  return guard(error, [&] {
    Config config(given, false);
    config.threads = 1;
    const uint32_t rows = in_range(config.max_rows, kMostRows, "max_rows");
    const Backends backends(config, std::move(config.accelerators));
    const Placement placement(backends, false);
    write_sized(memory, "strata_step_memory",
                measure_step(placement, rows, in_range(config.max_outputs, rows, "max_outputs")));
  });
}

strata_status strata_engine_open(const strata_config* given, strata_engine** engine, strata_error* error) {
  return guard(error, [&] {
    Config config(given, true);
    require_given(engine);
    const os::InterleavedMemory interleaved;  // for the weights; the engine's threads inherit it, and keep it
    *engine = new strata_engine(config, std::move(config.accelerators));
  });
}

void strata_engine_close(strata_engine* engine) { delete engine; }

strata_status strata_engine_describe(const strata_engine* engine, strata_engine_info* info,
                                     strata_error* error) {
  return guard(error, [&] {
    require_given(engine);
    write_sized(info, "strata_engine_info", engine->describe());
  });
}

strata_status strata_engine_placement(const strata_engine* engine, uint32_t* places, uint32_t capacity,
                                      strata_error* error) {
  return guard(error, [&] {
    require_given(engine, places);
    require(capacity >= engine->places().size(), "there are ", engine->places().size(), " ops");
    std::ranges::copy(engine->places(), places);
  });
}

strata_status strata_engine_expert_scores(strata_engine* engine, float* scores, uint64_t capacity,
                                          strata_error* error) {
  return guard(error, [&] {
    require_given(engine, scores);
    const std::vector<float> found = engine->expert_scores();
    require(capacity >= found.size(), "there are ", found.size(), " scores");
    std::ranges::copy(found, scores);
  });
}

void strata_engine_yield(strata_engine* engine) { engine->yield(); }

void strata_engine_abort(strata_engine* engine) { engine->abort(); }

strata_status strata_sequence_create(strata_engine* engine, strata_sequence** sequence, strata_error* error) {
  return guard(error, [&] {
    require_given(engine, sequence);
    *sequence = engine->create();
  });
}

strata_status strata_sequence_fork(const strata_sequence* source, strata_sequence** fork,
                                   strata_error* error) {
  return guard(error, [&] {
    require_given(source, fork);
    *fork = source->engine->adopt(*source);
  });
}

void strata_sequence_free(strata_sequence* sequence) {
  if (sequence) sequence->engine->free(sequence);
}

uint32_t strata_sequence_tokens(const strata_sequence* sequence, int32_t* tokens, uint32_t capacity) {
  sequence->copy_ids({tokens, std::min(capacity, sequence->length())});
  return sequence->length();
}

uint32_t strata_sequence_floor(const strata_sequence* sequence) { return sequence->floor(); }

strata_status strata_sequence_keep(strata_sequence* sequence, uint32_t length, strata_error* error) {
  return guard(error, [&] {
    require_given(sequence);
    sequence->keep(length);
  });
}

strata_status strata_sequence_export(const strata_sequence* sequence, void* bytes, uint64_t capacity,
                                     uint64_t* needed, strata_error* error) {
  return guard(error, [&] {
    require_given(sequence, needed);
    *needed = sequence->engine->export_to(*sequence, bytes, capacity);
  });
}

strata_status strata_sequence_import(strata_engine* engine, const void* bytes, uint64_t count,
                                     strata_sequence** sequence, strata_error* error) {
  return guard(error, [&] {
    require_given(engine, bytes, sequence);
    *sequence = engine->import_from({static_cast<const uint8_t*>(bytes), count});
  });
}

strata_status strata_sampler_create(const strata_engine* engine, const strata_sampling* sampling,
                                    strata_sampler** sampler, strata_error* error) {
  return guard(error, [&] {
    require_given(engine, sampler);
    *sampler = new strata_sampler(read_sized(sampling, "strata_sampling"), engine->vocabulary());
  });
}

void strata_sampler_free(strata_sampler* sampler) { delete sampler; }

uint32_t strata_sampler_read(strata_sampler* sampler, strata_token* tokens, uint32_t* count,
                             uint32_t timeout_ms) {
  return sampler->read(tokens, *count, timeout_ms);
}

uint32_t strata_sampler_state(const strata_sampler* sampler) { return sampler->state(); }

int32_t strata_sampler_last(const strata_sampler* sampler) { return sampler->last(); }

void strata_sampler_cancel(strata_sampler* sampler) { sampler->cancel(); }

strata_status strata_step(strata_engine* engine, const strata_work* work, uint32_t count,
                          strata_error* error) {
  return guard(error, [&] {
    require_given(engine, work);
    std::vector<strata_work> all;
    for (uint32_t i = 0; i < count; ++i) all.push_back(read_sized(work, "a strata_work", i));
    engine->step(all);
  });
}

strata_status strata_decode(strata_engine* engine, strata_sequence* const* sequences,
                            strata_sampler* const* samplers, uint32_t count, strata_error* error) {
  return guard(error, [&] {
    require_given(engine, sequences, samplers);
    engine->decode({sequences, count}, {samplers, count});
  });
}
