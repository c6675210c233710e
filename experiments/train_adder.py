"""Train a small adder from scratch, and follow the carry through its checkpoints.

    python experiments/train_adder.py

When does the model get sums right, when can a probe read its carries, and when does it use what is read? The study
`follow_the_carry` measures all three on one checkpoint, and `interp.run` draws them against the step.
"""

import argparse
import statistics
import string
from pathlib import Path

import pandas as pd
import torch
import transformers

import interp
from interp import patching

TEMPLATE = "{a}+{b}="
TOKENIZER = interp.character_tokenizer(string.printable)
BATCH = 128


def training_sums(held_out):
    """List the three-digit operand pairs with a three-digit sum, except the held-out pairs in either order."""
    unseen = {operands for problem in held_out for operands in (problem.operands, problem.operands[::-1])}
    return [(a, b) for a in range(100, 900) for b in range(100, 1000 - a) if (a, b) not in unseen]


def new_adder(seed):
    """An untrained Llama of 3 layers, for a token a character."""
    torch.manual_seed(seed)
    shape = {"num_hidden_layers": 3, "hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**shape, vocab_size=len(TOKENIZER), bos_token_id=None, eos_token_id=None)
    return transformers.LlamaForCausalLM(config)


def train(model, sums, checkpoints):
    """Train on sums such as `278+145=423`. `checkpoints` has a folder for each step to save, up to the last."""
    text, steps = "".join(f"{a}+{b}={a + b}\n" for a, b in sums), max(checkpoints)
    data = torch.tensor([string.printable.index(character) for character in text]).view(len(sums), -1)
    optimiser = torch.optim.AdamW(model.parameters(), lr=2e-3, betas=(0.9, 0.98), weight_decay=0.1)
    schedule = transformers.get_cosine_schedule_with_warmup(optimiser, steps // 20, steps)

    for step in range(steps + 1):
        batch = data[torch.randint(len(data), (BATCH,))]
        labels = batch.clone()
        labels[:, : len("278+145=")] = -100  # only the answer is learned
        loss = model(batch, labels=labels).loss
        if step in checkpoints:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
            model.save_pretrained(checkpoints[step])
            TOKENIZER.save_pretrained(checkpoints[step])
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()


def follow_the_carry(model, settings):
    """Probe and swap each carry at its column's two digits, and at the position that predicts the next digit up."""
    problems, layers = settings.own_problems, range(1, model.cfg.n_layers + 1)
    accuracy = interp.intervals.rate("rate", interp.solves(model, problems, **settings.format))
    by_layer, best = [], []
    for place in ("ones", "tens"):
        carry = interp.Feature.carry(place)
        positions = {"at its column's digits": (f"a.{place}", f"b.{place}"), "at the next digit's slot": (carry.at,)}
        for position, at in positions.items():
            acts = interp.capture_each(model, problems, at, layers=layers, **settings.format)
            where = {"feature": carry.name, "position": position}
            best.append(pd.DataFrame([{**where, "signal": "accuracy: the whole answer is right", **accuracy}]))
            for curve, chosen in (read(acts[at[-1]], carry), *swap(model, acts, carry, settings)):
                by_layer.append(curve.assign(**where))
                best.append(chosen.assign(**where))

    controls = {"operands": "probe on the input digits", "matched": "random swap of the same size"}
    chart = interp.charts.Curves(
        y="rate",
        hue=["signal"],
        panels=["feature", "position"],
        references=list(controls),
        title="Where the carry can be read, and where it is used",
        labels={"rate": "share of sums", **controls},
    )
    finding = f"The model gets {accuracy['rate']:.0%} of {len(problems)} unseen sums right."
    table, best = pd.concat(by_layer, ignore_index=True), pd.concat(best, ignore_index=True)
    return interp.Result("follow_the_carry", table, {}, {"best": best}, [chart], [finding])


def read(acts, carry):
    """Score a probe at each layer and at the best layer. The control is a probe on the input digits."""
    probes = interp.fit_probes(acts, carry.value)
    return [
        table[["layer", "low", "high", "operands"]].assign(rate=table.accuracy, signal="readable: probe accuracy")
        for table in (probes.table, probes.tables["best"])
    ]


def swap(model, acts, carry, settings):
    """Swap the carry, and score whether the next digit moves, and whether the other digits survive too.

    Unsolved pairs are kept, since early checkpoints solve none. At the operands, a swap can move the next digit just by
    rewriting the column, which spoils that column's own digit. So "used" requires the whole counterfactual answer. Even
    that does not name the variable: once the column's own digit has been read, swapping the `full` state does as well.
    """
    train, test = interp.split_problems(settings.own_problems, test_share=0.4, seed=settings.seed)
    pairs = interp.feature_pairs(test, carry, len(test) // 2, seed=settings.seed)
    pairs += interp.feature_pairs(test, carry, len(test) // 4, same=True, seed=settings.seed)
    swaps = patching.interchange(
        model,
        pairs,
        carry,
        positions=[tuple(acts)],
        train={at: states.select(train) for at, states in acts.items()},
        directions=["mean-diff", "matched", "full"],
        layers=range(1, model.cfg.n_layers + 1),
        other_digits=True,
        seed=settings.seed,
        **settings.format,
    )
    outcomes = swaps.tables["pairs"].query("differs")
    grid = outcomes.pivot(index=["direction", "layer"], columns=["base_problem", "source_problem"])
    kept = swaps.table.query("direction == 'mean-diff'").set_index("layer").kept
    return [
        swap_rates(grid.counterfactual, kept, "moved: a swap moves the next digit"),
        swap_rates(grid.whole, kept, "used: it moves that digit alone"),
    ]


def swap_rates(grid, kept, signal):
    """Tabulate the swap's rate at each layer and at the best layer, which is chosen for each pair on other pairs."""
    real, matched, full = (grid.loc[name].to_numpy(float) for name in ("mean-diff", "matched", "full"))
    best, each = interp.intervals.best_on_others(real, groups=grid.columns.get_level_values(0)), range(real.shape[1])

    def row(layer, moved, at_random, by_full, among=1):
        controls = {"matched": at_random.mean(), "full": by_full.mean(), "kept": kept[layer]}
        rate = interp.intervals.rate("rate", moved, pairs=grid.columns, among=among)
        return {"signal": signal, "layer": layer, **rate, **controls}

    chosen = row(kept.index[statistics.mode(best)], real[best, each], matched[best, each], full[best, each], len(real))
    return pd.DataFrame(map(row, kept.index, real, matched, full)), pd.DataFrame([chosen])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=4000, help="of training")
    parser.add_argument("--n", type=int, default=1000, help="sums to study, which training never sees")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default="results/adder", help="for checkpoints and results; replaced")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()

    held_out = interp.sample_problems(args.n, answer_digits=3, seed=args.seed)
    saved = [*range(0, min(args.steps, 1000), 50), *range(1000, args.steps, 500), args.steps]  # most is learned early
    checkpoints = {step: args.out / "checkpoints" / f"step-{step}" for step in saved}
    train(new_adder(args.seed), training_sums(held_out), checkpoints)
    settings = interp.Settings(problems=held_out, template=TEMPLATE, seed=args.seed)
    done = interp.run(follow_the_carry, checkpoints, settings, out=args.out, overwrite=True)
    for failure in done.failures:
        print(f"{failure.model} failed: {failure.message}")

    by_step = interp.compare(done.results).table
    by_step["signal"] = by_step.signal.str.partition(":")[0]
    for (feature, position), rows in by_step.groupby(["feature", "position"]):
        rates = rows.pivot(index="step", columns="signal", values="rate")
        print(f"\nThe {feature}, {position}:\n{rates.round(2).to_string()}")
    print(f"\nReport: {done.report}")
