"""Published networks with their real weights, for the benchmarks and the tests. The first use downloads them."""

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch import nn

MINILM = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "The river rose overnight, and by morning the lower road to the mill was under water.",
    "A compiler turns a program into instructions that a machine can run.",
    "She paid for the tickets.",
]


def minilm_path():
    return hf_hub_download(MINILM, "onnx/model.onnx")


def minilm_inputs(sentence, tokens=128):
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.enable_padding(length=tokens)
    encoded = tokenizer.encode(sentence)
    columns = {"input_ids": encoded.ids, "attention_mask": encoded.attention_mask, "token_type_ids": encoded.type_ids}
    return {name: np.array([column], np.int64) for name, column in columns.items()}


class Block(nn.Module):
    """A residual block: two 3x3 convolutions or, as a bottleneck, 1x1, 3x3 and 1x1."""

    def __init__(self, inputs, width, stride, bottleneck):
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        layers = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        layers = layers if bottleneck else [(width, 3, stride), (width, 3, 1)]
        self.depth, channels = len(layers), inputs
        for number, (outputs, size, step) in enumerate(layers, 1):
            self.add_module(f"conv{number}", nn.Conv2d(channels, outputs, size, step, size // 2, bias=False))
            self.add_module(f"bn{number}", nn.BatchNorm2d(outputs))
            channels = outputs
        self.downsample = nn.Sequential()
        if stride > 1 or inputs != channels:
            self.downsample.extend([nn.Conv2d(inputs, channels, 1, stride, bias=False), nn.BatchNorm2d(channels)])

    def forward(self, x):
        y = x
        for number in range(1, self.depth + 1):
            y = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(y.relu() if number > 1 else y))
        return (y + self.downsample(x)).relu()


class ResNet(nn.Module):
    """Its parameters have the names of timm's checkpoints."""

    def __init__(self, counts, bottleneck):
        super().__init__()
        self.conv1, self.bn1, channels = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), 64
        for stage, count in enumerate(counts):
            blocks = nn.Sequential()
            for number in range(count):
                blocks.append(Block(channels, 64 << stage, 2 if stage and not number else 1, bottleneck))
                channels = blocks[-1].outputs
            self.add_module(f"layer{stage + 1}", blocks)
        self.fc = nn.Linear(channels, 1000)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def resnet(depth):
    module = ResNet((2, 2, 2, 2), False) if depth == 18 else ResNet((3, 4, 6, 3), True)
    module.load_state_dict(load_file(hf_hub_download(f"timm/resnet{depth}.a1_in1k", "model.safetensors")))
    return module.eval()


def photograph():
    """scikit-learn's picture of a flower, cut to 224x224 and normalised as for ImageNet."""
    from sklearn.datasets import load_sample_image

    pixels = load_sample_image("flower.jpg")[100:324, 208:432] / 255
    scaled = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return torch.from_numpy(scaled.transpose(2, 0, 1)[None].astype(np.float32).copy())


def recurrent(kind):
    """Two layers, 512 wide, with torch's initial weights, and 32 steps of input."""
    torch.manual_seed(0)
    return getattr(nn, kind)(512, 512, 2).eval(), torch.randn(32, 1, 512)


def exported(module, x):
    return torch.onnx.export(module, (x,), input_names=["x"], dynamo=True, verbose=False).model_proto
