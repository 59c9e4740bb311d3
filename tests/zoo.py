"""PyTorch modules as people write them. `m` multiplies the hidden sizes of those that take it."""

import math

import torch
from torch import nn
from torch.nn import functional as F


class Module(nn.Module):
    """Some layers by name, and a function of the module and its arguments."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.function(self, x)


def tabular(m=1):
    return nn.Sequential(
        nn.BatchNorm1d(5),
        nn.Linear(5, 12 * m, bias=False),
        nn.BatchNorm1d(12 * m, momentum=0.3),
        nn.PReLU(),
        nn.Linear(12 * m, 8 * m),
        nn.RMSNorm(8 * m),
        nn.Mish(),
        nn.Linear(8 * m, 3),
        nn.LogSoftmax(dim=1),
    )


def branched():
    def forward(self, x):
        h = self.a(x).tanh()
        h = h + self.c(F.glu(self.b(h))) * self.gate
        return self.head(torch.cat([h, F.leaky_relu(self.d(h), 0.2)], dim=1)) / self.heat.exp()

    layers = dict(a=nn.Linear(5, 8), b=nn.Linear(8, 12), c=nn.Linear(6, 8), d=nn.Linear(8, 5))
    numbers = dict(gate=nn.Parameter(torch.tensor(0.5)), heat=nn.Parameter(torch.zeros(1)))
    return Module(forward, head=nn.Linear(13, 3), **layers, **numbers)


def convolutional():
    return nn.Sequential(
        nn.Conv2d(2, 4, (3, 2), padding=(1, 0), padding_mode="reflect"),
        nn.GroupNorm(2, 4),
        nn.SiLU(inplace=True),
        nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        nn.Conv2d(4, 4, 3, padding="same", groups=4),
        nn.ConvTranspose2d(4, 6, 2, stride=2),
        nn.InstanceNorm2d(6),
        nn.Hardswish(),
        nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        nn.Conv2d(6, 3, 2, dilation=2, padding=1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )


def text_cnn():
    def forward(self, x):
        return self.head(self.conv(self.embed(x).transpose(1, 2)).relu().max(dim=2).values)

    layers = dict(embed=nn.Embedding(6, 4, padding_idx=0), conv=nn.Conv1d(4, 8, 2))
    return Module(forward, head=nn.Linear(8, 3), **layers)


def lstm():
    def forward(self, x):
        states = self.rnn(x)[0]
        return self.head((states * self.score(states).softmax(dim=1)).sum(dim=1))

    rnn = nn.LSTM(3, 6, batch_first=True, bidirectional=True)
    nn.init.orthogonal_(rnn.weight_hh_l0)
    rnn.bias_ih_l0.data[6:12] = 1
    return Module(forward, rnn=rnn, score=nn.Linear(12, 1, bias=False), head=nn.Linear(12, 3))


def elman():
    def forward(self, x):
        state = self.start.expand(len(x), -1)
        for now in x.unbind(1):
            state = self.cell(torch.cat([now, state], dim=1)).tanh()
        return self.head(state)

    start = nn.Parameter(torch.zeros(8))
    return Module(forward, cell=nn.Linear(11, 8), head=nn.Linear(8, 3), start=start)


def masked_encoder():
    def forward(self, x):
        tokens = torch.cat([self.first.expand(len(x), -1, -1), self.embed(x)], dim=1)
        padding = F.pad(x == 0, (1, 0))
        return self.head(self.block(tokens, src_key_padding_mask=padding)[:, 0])

    block = nn.TransformerEncoderLayer(8, 2, 12, dropout=0.0, batch_first=True)
    block = nn.TransformerEncoder(block, 2, enable_nested_tensor=False)
    first = nn.Parameter(torch.zeros(1, 1, 8))
    return Module(forward, embed=nn.Embedding(6, 8), first=first, block=block, head=nn.Linear(8, 3))


class Tied(nn.Module):
    """A causal block whose head is its embedding."""

    def __init__(self, m=1):
        super().__init__()
        self.embed, self.norm = nn.Embedding(6, 8 * m), nn.LayerNorm(8 * m)
        self.qkv, self.out = nn.Linear(8 * m, 24 * m), nn.Linear(8 * m, 8 * m)
        self.m = m
        nn.init.normal_(self.embed.weight, std=0.2)

    def forward(self, x):
        h = self.embed(x)
        q, k, v = self.qkv(h).view(*x.shape, 3, -1, 4).permute(2, 0, 3, 1, 4)
        scores = (q @ k.mT / math.sqrt(4)).masked_fill(torch.ones(4, 4).tril() == 0, -math.inf)
        h = h + self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        return F.linear(self.norm(h), self.embed.weight) / self.m


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ELU())
        self.heads = nn.ModuleList(nn.Linear(8, 3) for _ in range(2))

    def forward(self, x, task):
        return self.heads[task](self.trunk(x))


def examples(kind, count=6):
    if kind in (text_cnn, masked_encoder, Tied):
        return torch.randint(6, (count, 4))
    return torch.randn(
        count, *{convolutional: (2, 5, 6), lstm: (3, 3), elman: (3, 3)}.get(kind, (5,))
    )
