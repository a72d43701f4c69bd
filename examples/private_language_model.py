"""Private fine-tuning (DP-SGD) of a whole language model, tied head included, or of LoRA adapters.

The unit of privacy is one line of the text file: epsilon bounds what the saved model tells of any
one line. A person who wrote several lines, or a secret that stands in several, is protected less.
The number of lines and the printed training loss are not private.
"""

from language_model import DEVICE, FineTuning, options
from tqdm import tqdm

if __name__ == "__main__":
    run = FineTuning(options(__doc__))
    bar = tqdm(run.batches(), total=run.steps, unit="step", leave=False, disable=None)
    for batch in bar:
        losses = run.add(**{name: tensor.to(DEVICE) for name, tensor in batch.items()})
        run.optimizer.step()  # An empty batch too: it adds noise, and counts.
        if len(losses):
            bar.set_postfix(loss=run.losses[-1])
    run.finish()
