import torch
import torch.multiprocessing as mp


def work(rank, together):
    model = torch.nn.Linear(8192, 8192, device="cuda")  # blamed
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    for _ in range(3):
        together.wait()
        model(torch.zeros(2048, 8192, device="cuda")).mean().backward()
        optimizer.step()
    together.wait()


if __name__ == "__main__":
    mp.start_processes(work, (mp.Barrier(2),), nprocs=2, start_method="fork")
