import torch

from dcasefast.ops import host_memory

MEGABYTE = 1 << 18  # floats


def test_a_block_is_reused_only_after_its_last_view_is_gone():
    pool = host_memory.Pool()
    tensor = pool.take((2, 8, 4, 4), channels_last=True)
    assert tensor.is_contiguous(memory_format=torch.channels_last)
    address, view = tensor.data_ptr(), tensor[1].numpy()
    assert address % 64 == 0
    del tensor
    other = pool.take((256,))
    assert other.data_ptr() != address
    del view
    assert pool.take((256,)).data_ptr() == address


def test_a_lasting_tensor_does_not_hold_a_much_larger_block():
    pool = host_memory.Pool()
    address = pool.take((1000,)).data_ptr()
    assert pool.take((100,), brief=True).data_ptr() == address
    assert pool.take((100,)).data_ptr() != address


def test_growing_requests_do_not_pile_up():
    pool = host_memory.Pool()
    for megabytes in range(1, 100):
        kept = pool.take((megabytes * MEGABYTE,))
    assert pool.size() <= 2 * kept.nbytes * host_memory.SLACK + host_memory.SPARE
    pool.release()
    assert pool.size() == kept.nbytes
