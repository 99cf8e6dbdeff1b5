"""The order of a batch's calls to CUDA, which is mocked. tests/models/test_cuda.py has the tests for a real GPU."""

from unittest import mock

import torch

from mimo_loader.device import BatchDevice


def test_finishing_waits_for_queued_work_and_only_tensors_on_the_gpu_are_handed_over():
    on_gpu, on_host = mock.Mock(torch.Tensor, is_cuda=True), torch.tensor(7)
    with mock.patch.object(torch, "cuda") as cuda:
        device = BatchDevice("cuda:0")
        with device.side_stream():
            cuda.Stream().wait_stream.assert_called_once_with(cuda.current_stream())
            cuda.Event().synchronize.assert_not_called()
        cuda.Event().synchronize.assert_called_once()
        device.hand_over({"input_ids": on_gpu, "max_seqlen_q": on_host})
    on_gpu.record_stream.assert_called_once_with(cuda.current_stream())
