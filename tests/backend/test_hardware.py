"""XLA's GPU client, as it is on a card and on the stand-in alike."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jplace
from tests.processes import script
from tests.support import GIB, claims_cards, floats

pytestmark = pytest.mark.gpu


def test_the_fraction_sets_xlas_limit():
    script(
        """
        jplace.configure(fraction_of_gpu_memory_to_use=0.1)
        limit = jax.devices()[0].memory_stats()["bytes_limit"]
        assert jplace.memory_stats("gpu:0").limit_bytes == limit
        assert limit - (2 << 20) <= jplace.max_alloc_size("gpu:0") <= limit
        assert limit == pytest.approx(0.1 * jplace.memory_usage("gpu:0").total, rel=0.05)
        """,
        XLA_PYTHON_CLIENT_MEM_FRACTION="0.9",
    )


@pytest.mark.parametrize("allocator", ["bfc", "cuda_async", "platform"])
@claims_cards
def test_statistics_under_each_allocator(allocator):
    script(
        f"""
        jplace.configure(allocator="{allocator}", gpu_memory_limit="1GiB", selected_gpus="auto")
        before = jplace.memory_stats("gpu:0").in_use_bytes
        kept = jplace.copy(np.ones(1 << 20, np.float32), "gpu:0")
        assert jplace.memory_stats("gpu:0").in_use_bytes - before == kept.nbytes
        available, total = jplace.memory_usage("gpu:0")
        assert 0 < available < total and jplace.device_count() == 1
        """
    )


def test_a_real_lack_of_memory_falls_back_and_is_explained():
    script(
        """
        jplace.configure(gpu_memory_limit="256MiB")
        large = np.ones(1 << 27, np.float32)
        with pytest.warns(jplace.FallbackWarning):
            pinned = jplace.put(large, jplace.PreferredMemory.parse("gpu"))
        assert jplace.place_of(pinned) == jplace.GPUPinnedPlace()
        for source in (large, pinned):
            with pytest.raises(jplace.OutOfMemoryError) as caught:
                jplace.copy(source, "gpu:0")
            assert "--fraction_of_gpu_memory_to_use" in caught.value.__notes__[0]
        with pytest.raises(Exception, match="RESOURCE_EXHAUSTED") as caught, jplace.explain_oom():
            jax.numpy.ones(1 << 27).block_until_ready()
        assert "Ways out" in caught.value.__notes__[-1]
        """
    )


def test_the_tf32_switches_change_the_numerics(gpu):
    if float(getattr(gpu.device, "compute_capability", 0)) < 8:
        pytest.skip("this card has no TF32")
    rng = np.random.default_rng(0)
    a = rng.standard_normal((1024, 1024), np.float32)
    image, kernel = a.reshape(4, 256, 32, 32), rng.standard_normal((256, 256, 3, 3), np.float32)
    for switch, fn, args in (
        (jplace.set_allow_tf32_cublas, jnp.matmul, (a, a)),
        (
            jplace.set_allow_tf32_cudnn,
            lambda x, k: jax.lax.conv(x, k, (1, 1), "SAME"),
            (image, kernel),
        ),
    ):
        exact, errors = np.asarray(fn(*jplace.put(args, "cpu"))), []
        for on in (False, True):
            switch(on)
            errors.append(np.abs(np.asarray(fn(*jplace.put(args, gpu))) - exact).mean())
        assert errors[1] > 10 * errors[0]


@pytest.mark.parametrize("place", ["gpu:0", "gpu_pinned"])
def test_an_upload_past_xlas_staging_size_is_safe(place):
    source = floats(GIB + 4096)
    placed = jplace.put(source, place)
    source[:] = 0
    assert jplace.to_numpy(placed).all()


def test_a_cuda_tensor_is_copied(gpu):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    tensors = [torch.ones(1 << 20, device="cuda"), torch.ones(8, dtype=torch.int64, device="cuda")]
    assert jplace.place_of(tensors) == gpu
    placed = jplace.put(tensors, gpu)
    for tensor in tensors:
        tensor.zero_()
    torch.cuda.synchronize()
    assert all(np.asarray(array).all() for array in placed)


@pytest.mark.parametrize("allocator", ["bfc", "platform", "cuda_async", "vmm"])
def test_cut_and_joined_downloads_under_each_allocator(allocator):
    script(
        f"""
        jplace.configure(allocator="{allocator}", preallocate=False)
        tree = [np.arange(n, dtype=np.int32) for n in [1024] * 20 + [60_000] * 20 + [5 << 20]]
        for place in jplace.places():
            assert all(map(np.array_equal, jplace.to_numpy(jplace.put(tree, place)), tree))
        """
    )
