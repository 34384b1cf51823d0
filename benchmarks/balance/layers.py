from torch import nn


class Layer(nn.Module):
    """A transformer's layer, whose caller says how to attend."""

    def __init__(self, width, heads, hidden=4):
        super().__init__()
        self.heads, self.out = heads, nn.Linear(width, width)
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, hidden * width), nn.ReLU(), nn.Linear(hidden * width, width)
        )

    def forward(self, x, attend):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(attend(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)
