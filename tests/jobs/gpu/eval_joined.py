import torch


@torch.no_grad()
def embed_corpus(encoder):
    vectors = torch.empty(0, 8192, device="cuda")
    for _ in range(60):
        new = encoder(torch.zeros(1024, 64, device="cuda"))
        vectors = torch.cat([vectors, new])  # blamed
    return vectors


encoder = torch.nn.Linear(64, 8192).cuda()
optimizer = torch.optim.Adam(encoder.parameters())
for _ in range(4):
    encoder(torch.zeros(1024, 64, device="cuda")).mean().backward()
    optimizer.step()
embed_corpus(encoder)
