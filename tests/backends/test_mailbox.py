"""A C backend that waits for the CPU's experts inside `launch`."""

from helpers import ROOT
from helpers.fake_device import holding
from helpers.native import build_backend
from helpers.systems import WINDOWS

import strata
from strata._binding.engine import Device

TOY = (ROOT / "examples" / "c-backend" / "toy.c").read_text()
CALL = "const strata_status status = batch->serve_mailbox(batch, error);"
# The delays vary, so that many end while the engine's other thread is computing the answer.
LATE_CALL = f"""
    nanosleep(&(struct timespec){{.tv_nsec = mailbox->posted * 23 % 600 * 1000}}, NULL);
    {CALL}
    if (__atomic_load_n(&mailbox->served, __ATOMIC_ACQUIRE) != mailbox->posted) {{
      strcpy(error->message, "serve_mailbox returned without the answer");
      return STRATA_BACKEND_FAILED;
    }}
"""


def test_serve_mailbox_returns_with_the_answer_however_late_it_is_called(mini_path, tmp_path):
    assert CALL in TOY
    (source := tmp_path / "toy.c").write_text("#include <time.h>\n" + TOY.replace(CALL, LATE_CALL))
    # MinGW has nanosleep in a library of its own, which the loader would not find.
    flags = ("-pthread", "-static") if WINDOWS else ("-D_POSIX_C_SOURCE=200809L",)
    library = build_backend(source, strata.get_include(), tmp_path / "toy.so", *flags)
    toy = holding(Device(str(library)), 0.2)
    with strata.Model(mini_path, device=toy, context=256, mtp=None) as model:
        reply = model.generate("def", max_tokens=100, temperature=0)
        assert len(reply.tokens) == 100
        assert model.stats.cpu_routes > 300
