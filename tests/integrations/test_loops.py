"""`watch` and `adapt` in loops as people write them."""

import copy
import gc
import io
import logging
import weakref
from itertools import chain, pairwise

import pytest
import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from support import oracle
from support.lightning_job import X, Y
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import ChainedScheduler, OneCycleLR, ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader, TensorDataset

from noisebatch import adapt, watch
from noisebatch.control import FixedController
from noisebatch.errors import InputError


def job(*middle, kind=torch.optim.SGD, rate=0.1):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), *middle, nn.Linear(8, 3))
    return model, kind(model.parameters(), rate)


def loader(batch=8, size=512, **options):
    return DataLoader(TensorDataset(X[:size], Y[:size]), batch, **options)


def train(model, optimizer, batches, loss_fn=cross_entropy, after=lambda: None):
    """Returns the size of each turn."""
    sizes = []
    for x, y in batches:
        loss = loss_fn(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5)
        optimizer.step()
        after()
        sizes.append(len(x))
    return sizes


def pinned(size=32, **options):
    return {"controller": FixedController(batch_size=size, micro_batch=4, **options)}


def assert_same(model, other, **tolerance):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), **tolerance)


def is_intercepting():
    return torch.overrides.has_torch_function([X])


def scaled(model, optimizer, batches, scaler, wrapped=None):
    for x, y in batches:
        optimizer.zero_grad()
        scaler.scale(cross_entropy(model(x), y)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        if wrapped is None:
            scaler.step(optimizer)
            scaler.update()
        else:
            wrapped.step()


def test_a_scalers_factor_is_found_and_a_skipped_step_forgotten(device):
    model, optimizer = job(rate=0)
    expected = oracle.loop(model, cross_entropy, X[:32], Y[:32], 8)
    monitor, batch = watch(model.to(device), optimizer, 8), (X[:32].to(device), Y[:32].to(device))
    batches = [(batch[0] * torch.inf, batch[1]), batch]
    scaled(model, optimizer, batches, torch.amp.GradScaler(device, init_scale=1000.0))
    oracle.assert_matches(monitor.reading, expected)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_held_gradients_survive_a_scale_that_grows(is_wrapped):
    (model, optimizer), (large, same) = job(), job()
    scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    Accelerator(cpu=True)
    wrapped = AcceleratedOptimizer(optimizer, False, scaler) if is_wrapped else None
    adapted = adapt(model, wrapped or optimizer, loader(size=136), join=False, **pinned())
    scaled(model, optimizer, adapted, scaler, wrapped)
    batches = zip(*(each[:136].split([8] + [32] * 4) for each in (X, Y)), strict=True)
    scaled(large, same, batches, torch.amp.GradScaler("cpu"))
    assert_same(model, large)


def test_clipping_does_not_reach_batch_norms_calibration():
    def read(limit):
        model, optimizer = job(nn.BatchNorm1d(8), rate=0)
        monitor = watch(model, optimizer, 8, every=2)
        for x, y in loader(32):
            optimizer.zero_grad()
            cross_entropy(model(x), y).backward()
            nn.utils.clip_grad_value_(model.parameters(), limit)
            optimizer.step()
        return monitor.reading.example_variance

    assert read(1e-4) == pytest.approx(read(1e4))


def test_passes_with_no_backward_and_other_models_losses_do_not_count():
    (model, optimizer), critic = job(rate=0), nn.Linear(3, 3)
    monitor = watch(model, optimizer, 8)
    model(X[:5])
    outputs = model(X[:32])
    critic(outputs.detach()).sum().backward()
    with torch.no_grad():
        model(X[:7])
    cross_entropy(outputs, Y[:32]).backward()
    optimizer.step()
    monitor.close()
    oracle.assert_matches(monitor.reading, oracle.loop(model, cross_entropy, X[:32], Y[:32], 8))


def test_a_loop_may_call_the_parts_of_its_model():
    model, optimizer = job(rate=0)
    monitor = watch(model, optimizer, 8, every=1)
    for _ in range(2):
        optimizer.zero_grad()
        cross_entropy(model.forward(X[:32]), Y[:32]).backward()
        optimizer.step()
    monitor.close()
    oracle.assert_matches(monitor.reading, oracle.loop(model, cross_entropy, X[:32], Y[:32], 8))


def test_two_backward_calls_on_one_forward_give_no_wrong_reading(caplog):
    model, optimizer = job()
    monitor, outputs = watch(model, optimizer), model(X[:32])
    outputs.sum().backward(retain_graph=True)
    outputs.square().sum().backward()
    optimizer.step()
    assert monitor.reading is None
    assert "two backward calls" in caplog.text


def test_a_compiled_model_is_read_from_outside(caplog):
    model, optimizer = job(rate=0)
    expected = oracle.loop(model, cross_entropy, X[:32], Y[:32], 8)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with watch(model, optimizer) as inside:
        train(compiled, optimizer, [(X[:32], Y[:32])] * 3)
    assert inside.reading is None
    assert "torch.compile" in caplog.text
    with watch(compiled, optimizer, 8, every=4) as outside:
        train(compiled, optimizer, [(X[:32], Y[:32])] * 10)
    oracle.assert_matches(outside.reading, expected)


def test_copies_failures_and_closing_leave_nothing_behind():
    model, optimizer = job()
    with adapt(model, optimizer, loader(), **pinned()) as adapted:
        torch.save(model, saved := io.BytesIO())
        assert b"noisebatch" not in saved.getvalue()
        copy.deepcopy(model)(X).sum().backward()
        with pytest.raises(RuntimeError):
            model(X[:, :2])
        assert not is_intercepting()
        train(model, optimizer, adapted)
        model(X)
    assert not is_intercepting()
    assert not (model._forward_pre_hooks or model._forward_hooks or "step" in vars(optimizer))


def test_a_job_that_is_never_closed_is_still_freed():
    model, optimizer = job()
    train(model, optimizer, adapt(model, optimizer, loader(size=32)))
    alive = weakref.ref(model)
    del model, optimizer
    gc.collect()
    assert alive() is None


def test_figures_reach_tensorboard(tmp_path):
    model, optimizer = job()
    with watch(model, optimizer, 4, every=2, tensorboard=tmp_path) as monitor:
        train(model, optimizer, loader(size=40))
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("noise_scale")
    assert [event.step for event in events] == [0, 2, 4]
    assert events[-1].value == pytest.approx(monitor.noise_scale)


def test_joined_batches_keep_each_example_and_the_schedule_on_time():
    model, optimizer = job()
    scheduler, seen = OneCycleLR(optimizer, 0.1, total_steps=3 * 63), []

    def loss_fn(outputs, labels):
        seen.extend(labels.tolist())
        return cross_entropy(outputs, labels % 3)

    data = DataLoader(TensorDataset(X[:500], torch.arange(500)), 8, shuffle=True)
    for _ in range(3):
        adapted = adapt(model, optimizer, data, scheduler=scheduler, **pinned())
        sizes = train(model, optimizer, adapted, loss_fn, scheduler.step)
        assert sorted(seen[-500:]) == list(range(500))
    assert sizes == [32] * 15 + [20]
    assert adapted.dataset is data.dataset
    assert scheduler.last_epoch == adapted.steps == 3 * 63


def test_only_schedules_by_steps_are_stepped_for_joined_batches():
    model, optimizer = job()
    seldom, inner, plateau = (
        StepLR(optimizer, 9),
        StepLR(optimizer, 99),
        ReduceLROnPlateau(optimizer),
    )
    schedulers, counts = [seldom, chained := ChainedScheduler([inner]), plateau], []

    def after():
        chained.step()
        plateau.step(0.0)
        counts.append(adapted.steps)
        if adapted.steps % 100 == 0:
            seldom.step()

    adapted = adapt(model, optimizer, list(loader()) * 5, scheduler=schedulers, **pinned(56))
    assert max(train(model, optimizer, adapted, after=after)) == 56
    assert (seldom.last_epoch, inner.last_epoch, plateau.last_epoch) == (3, 320, len(counts))


def clips_values(model, optimizer, batches):
    for x, y in batches:
        optimizer.zero_grad(set_to_none=False)
        cross_entropy(model(x), y).backward()
        model[0].weight.grad.add_(model[0].weight.detach(), alpha=0.1)
        nn.utils.clip_grad_value_(model.parameters(), 0.05)
        optimizer.step()


def throws_passes_away(model, optimizer, batches):
    for x, y in batches:
        model(x).sum().backward()
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        optimizer.step()
        model(x).square().sum().backward()  # as a generator's loss does to its critic


def gives_a_closure(model, optimizer, batches):
    for x, y in batches:

        def closure(x=x, y=y):
            optimizer.zero_grad()
            (loss := cross_entropy(model(x), y)).backward()
            return loss

        assert optimizer.step(closure) > 0


def fetches_before_backward(model, optimizer, batches):
    batch = next(more := iter(batches))
    while batch is not None:
        loss, batch = cross_entropy(model(batch[0]), batch[1]), next(more, None)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def reads_ahead(model, optimizer, batches):
    train(model, optimizer, (batch for batch, _ in pairwise(chain(batches, [None]))))


@pytest.mark.parametrize(
    "loop",
    [clips_values, throws_passes_away, gives_a_closure, fetches_before_backward, reads_ahead],
)
def test_a_loops_habits_act_on_the_whole_step(loop):
    (model, optimizer), (large, same) = job(), job()
    sizes = [8, 32, 32, 24, 8] if loop is reads_ahead else [8, 32, 32, 32]
    join = None if loop in (fetches_before_backward, reads_ahead) else False
    with adapt(model, optimizer, loader(size=104), join=join, **pinned()) as adapted:
        loop(model, optimizer, adapted)
    with watch(large, same, 4, dataset_size=104) as monitor:
        loop(large, same, zip(*(t[:104].split(sizes) for t in (X, Y)), strict=True))
    assert_same(model, large)
    oracle.assert_matches(adapted.reading, monitor.reading)


def test_a_short_last_window_is_not_taken_for_the_rule():
    model, optimizer = job()
    adapted, updates = adapt(model, optimizer, loader(size=104), **pinned()), []
    optimizer.register_step_post_hook(lambda *_: updates.append(adapted.steps))
    for _ in range(3):
        for count, (x, y) in enumerate(adapted, 1):
            cross_entropy(model(x), y).backward()
            if count % 2 == 0 or count == len(adapted):
                optimizer.step()
                optimizer.zero_grad()
    assert updates[-4:] == [16, 18, 20, 21]


def test_both_models_of_a_gan_are_read():
    def read(*watched):
        (maker, its), (critic, other) = job(rate=0), job(rate=0)
        critic.insert(0, nn.Linear(3, 6))
        pairs = {"maker": (maker, its), "critic": (critic, other)}
        monitors = [watch(*pairs[name], 8, every=1) for name in watched]
        for _ in range(2):
            other.zero_grad()
            critic(X[:32, :3]).mean().backward()
            critic((made := maker(X[32:64])).detach()).square().mean().backward()
            other.step()
            its.zero_grad()
            cross_entropy(critic(made), Y[:32]).backward()
            its.step()
        for monitor in monitors:
            monitor.close()
        return [monitor.reading for monitor in monitors]

    for found, alone in zip(read("maker", "critic"), read("maker") + read("critic"), strict=True):
        oracle.assert_matches(found, alone)
    assert not is_intercepting()


class Unsized:
    def __iter__(self):
        return iter(loader())


@pytest.mark.parametrize(
    "reason", ["scheduler", "rate changes", "sum", "drops", "more than tensors", "second axis"]
)
def test_what_cannot_be_joined_is_accumulated_and_named(reason, caplog):
    def run(join):
        model, optimizer = job(rate=0.01)
        data, loss_fn, after = loader(drop_last=reason == "drops"), cross_entropy, lambda: None
        if reason == "scheduler":
            after = StepLR(optimizer, 40).step
        elif reason == "rate changes":
            rates = iter(torch.linspace(0.01, 0, 64).tolist())
            after = lambda: optimizer.param_groups[0].update(lr=next(rates))  # noqa: E731
        elif reason == "sum":
            loss_fn = nn.CrossEntropyLoss(reduction="sum")
        elif reason == "more than tensors":
            data = [(x, y, str(x)) for x, y in data]
        elif reason == "second axis":
            data = list(loader(6))
        batches = adapt(model, optimizer, data, join=join, **pinned(24))
        train(model, optimizer, (batch[:2] for batch in batches), loss_fn, after)
        return model

    with caplog.at_level(logging.WARNING):
        assert_same(run(None), run(False))
    assert reason in caplog.text


def test_memory_limits_a_pass(monkeypatch):
    joiner = "noisebatch.integrations.adapting.joiner"
    for name, value in {"memory_in_use": 100, "peak_memory": 110, "free_memory": 45}.items():
        monkeypatch.setattr(f"{joiner}.{name}", lambda _, value=value: value)
    (model, optimizer), (held, same) = job(), job()
    assert max(train(model, optimizer, adapt(model, optimizer, Unsized(), **pinned(64)))) == 24
    train(held, same, adapt(held, same, loader(), join=False, **pinned(64)))
    assert_same(model, held)


def test_adams_memory_stays_the_same_in_examples():
    (model, optimizer), (large, same) = job(kind=torch.optim.AdamW), job(kind=torch.optim.AdamW)
    train(model, optimizer, adapt(model, optimizer, loader(size=56), **pinned(24, coupling="sqrt")))
    train(large, same, [(X[:8], Y[:8])])
    same.param_groups[0].update(lr=0.1 * 3**0.5, betas=(0.9, 0.999**3))
    train(large, same, zip(X[8:56].split(24), Y[8:56].split(24), strict=True))
    assert_same(model, large)
    assert optimizer.param_groups[0]["betas"] == (0.9, 0.999)


def test_a_run_is_repeated_by_its_cost_and_resumed_in_mid_step():
    def begin(**options):
        model, optimizer = job(kind=torch.optim.Adam, rate=0.001)
        return model, optimizer, adapt(model, optimizer, list(loader()) * 8, join=False, **options)

    model, optimizer, adapted = begin(step_cost=50)
    saved = []

    def save():
        if not saved and adapted.batch_size and adapted.step_cost and adapted.watcher.has_held:
            states = [each.state_dict() for each in (model, optimizer, adapted)]
            torch.save(states, file := io.BytesIO())
            saved.append((file.getvalue(), adapted.steps))

    train(model, optimizer, adapted, after=save)
    assert adapted.batch_size >= 24
    (data, steps), parts = saved[0], begin(step_cost=50)
    for part, state in zip(parts, torch.load(io.BytesIO(data)), strict=True):
        part.load_state_dict(state)
    rest = adapt(*parts[:2], (list(loader()) * 8)[steps:], join=False, step_cost=50)
    train(*parts[:2], rest)
    assert rest.batch_size == adapted.batch_size
    assert_same(parts[0], model, atol=0, rtol=0)


def test_a_batch_that_would_save_no_time_stays(caplog):
    model, optimizer = job()
    train(model, optimizer, adapted := adapt(model, optimizer, list(loader()) * 5, step_cost=1))
    assert adapted.batch_size == 8
    assert "keeps your batch of 8" in caplog.text


def test_mistakes_are_named():
    (model, optimizer), (_, another) = job(), job()
    adapt(model, optimizer, loader())
    for call, message in [
        (lambda: watch(model, another), "none of the model's"),
        (lambda: watch(optimizer, model), "torch optimizer"),
        (lambda: watch(model, optimizer, engine="loop"), "measure_noise"),
        (lambda: adapt(model, optimizer, loader(), C=4), "other options"),
        (lambda: adapt(model, torch.optim.LBFGS(model.parameters()), loader()), "another optim"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
