"""What each API key holds, and its quotas."""

from contextvars import ContextVar
from typing import NamedTuple

from service.core.errors import Problem
from service.core.settings import Settings


class Quota:
    def __init__(self, what: str, setting: str) -> None:
        self.what = what
        self.setting = setting
        self.limit: int | None = None
        self.used = 0

    def check(self, amount: int, own: int = 0) -> None:
        """`own` is what the same request holds already."""
        if self.limit is not None and self.used + amount > self.limit:
            raise OverQuota(self, amount, own)


class OverQuota(Problem):
    def __init__(self, quota: Quota, amount: int, own: int) -> None:
        is_lasting = own + amount > (quota.limit or 0)
        cause = (
            f", and this request alone needs at least {own + amount:,}. Send less"
            if is_lasting
            else f"; it holds {quota.used:,} and asks for {amount:,}. "
            "Wait for its other jobs, delete what it has stored, send less"
        )
        detail = f"This key may hold {quota.limit:,} {quota.what}{cause}, or raise SORTYARD_{quota.setting}."
        super().__init__("quota_exceeded", detail, retryable=not is_lasting)


class Limits(NamedTuple):
    places: int | None
    memory_bytes: int | None
    disk_bytes: int | None


class Tenant:
    def __init__(self, name: str) -> None:
        self.name = name
        self.places = Quota("places in the queue", "TENANT_QUEUE_SIZE")
        self.memory = Quota("bytes of host memory", "TENANT_MEMORY_LIMIT")
        self.disk = Quota("bytes of disk", "TENANT_DISK_LIMIT")

    def limit_to(self, limits: Limits) -> None:
        self.places.limit, self.memory.limit, self.disk.limit = limits


# Whose request is running. The arena charges its leases to them.
current_tenant: ContextVar[Tenant | None] = ContextVar("current_tenant", default=None)


class Tenants(dict[str, Tenant]):
    def __init__(self, settings: Settings, names: int) -> None:
        self._settings = settings
        self._are_several = names > 1
        self._limits = Limits(None, None, None)

    def __missing__(self, name: str) -> Tenant:
        tenant = self[name] = Tenant(name)
        tenant.limit_to(self._limits)
        return tenant

    def share_out(self, host_bytes: int, disk_bytes: int) -> None:
        """With several keys, by default none may take so much that the others have nothing."""
        settings, several = self._settings, self._are_several
        self._limits = Limits(
            settings.tenant_queue_size or (max(1, settings.queue_size // 2) if several else None),
            settings.tenant_memory_limit or (host_bytes * 3 // 4 if several else None),
            settings.tenant_disk_limit or (disk_bytes * 3 // 4 if several else None),
        )
        for tenant in self.values():
            tenant.limit_to(self._limits)
