"""How well a classifier learns scikit-learn's digits, sorted by label, under each way of shuffling."""

import itertools

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import common
from mimo_loader import CanonicalGroupBatchSampler, OrderConfig

BATCH, BLOCK, BUFFER = 6, 11, 12  # a buffer of 132 of 1,347 samples


def sampled(**order):
    def epochs(rows, seed):
        sampler = CanonicalGroupBatchSampler(rows, BATCH, (1,), 1, 0, OrderConfig(seed=seed, **order))
        return (np.concatenate(list(sampler)) for _ in itertools.count())

    return epochs


def unshuffled(rows, seed):
    return itertools.repeat(np.arange(rows))


def sliding_window(rows, seed):
    random = np.random.default_rng(seed)
    while True:
        window, order = list(range(BLOCK * BUFFER)), []
        for following in range(len(window), rows):
            place = random.integers(len(window))
            order.append(window[place])
            window[place] = following
        yield np.array([*order, *random.permutation(window)])


def blocks_only(rows, seed):
    random, blocks = np.random.default_rng(seed), np.split(np.arange(rows), range(BLOCK, rows, BLOCK))
    while True:
        yield np.concatenate([blocks[number] for number in random.permutation(len(blocks))])


ORDERS = {
    "no shuffle": unshuffled,
    "sliding window": sliding_window,
    "blocks only": blocks_only,
    "block order": sampled(shuffle="block", block_size=BLOCK, buffer_blocks=BUFFER),
    "full shuffle": sampled(),
}


def accuracies(order, seed, epochs):
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split(np.float32(images / 16), labels, stratify=labels, random_state=seed)
    train, test, answers, test_answers = map(torch.as_tensor, parts)
    answers, by_label = answers.sort(stable=True)
    train = train[by_label]
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), 0.2)
    for epoch, ids in enumerate(itertools.islice(order(len(train), seed), epochs)):
        optimizer.param_groups[0]["lr"] = 0.2 * 0.8**epoch
        for batch in torch.as_tensor(ids).split(BATCH):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(train[batch]), answers[batch]).backward()
            optimizer.step()
        yield 100 * (model(test).argmax(1) == test_answers).float().mean().item()


def main(args, folder):
    last, seeds = (1, 1) if args.tiny else (10, 5)
    curves = {name: np.array([list(accuracies(own, s, last)) for s in range(seeds)]) for name, own in ORDERS.items()}
    rows = [
        [name, *(f"{runs[:, e].mean():.1f} ± {runs[:, e].std():.1f}" for e in (0, -1))] for name, runs in curves.items()
    ]
    common.show(["order", "accuracy after 1 epoch, %", "after the last epoch, %"], rows)
    picture, axes = common.figure(figsize=(7.5, 3.4))
    colours, epochs = ("#c0392b", "#e3a33b", common.OTHERS, common.OURS, "black"), range(1, last + 1)
    for (name, runs), colour in zip(curves.items(), colours, strict=True):
        axes.plot(epochs, runs.mean(0), "--" if colour == "black" else "-", label=name, color=colour)
        axes.fill_between(epochs, runs.min(0), runs.max(0), color=colour, alpha=0.12, linewidth=0)
    axes.set(xlabel="epoch", ylabel="test accuracy, %", title=f"Digits sorted by label, over {seeds} seeds")
    picture.legend(frameon=False, loc="outside right center")
    common.save_figure(picture, "convergence", args)


if __name__ == "__main__":
    common.run(main, __doc__, chart=True)
