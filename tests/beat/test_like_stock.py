"""One stock beat and three of ours live through the same random story, and send the same ticks.

Where the manual lists a difference, the story leaves it out or the stock side is corrected for it.
"""

import os
import random
from collections import Counter

import pytest
from celery.schedules import crontab
from django.core.cache import cache
from django_celery_beat.models import ClockedSchedule, PeriodicTask, PeriodicTasks

from .rows import add, admin_action, cron, edit, every
from .simulation import HOUR, STOCK

SEEDS = range(int(os.environ.get("BEAT_SEEDS", 2)))
ZONES = ["UTC", "Asia/Tokyo", "America/Chicago"]


class Story:
    """Its choices depend on the seed alone, never on what the beats have done."""

    def __init__(self, world, seed, stock):
        self.world, self.stock, self.random = world, stock, random.Random(seed)
        # Odd seeds take days, in steps after each of which every beat reads all rows again.
        self.unit = HOUR if seed % 2 else 10
        self.entries = {name: self.schedule() for name in "ab"}
        self.config = {"timezone": "UTC", "enable_utc": True, "beat_sync_every": 1}
        self.rows, self.log = set(), []

    def play(self):
        world = self.world
        world.time, world.messages = 0, []
        PeriodicTasks.update_changed()  # a stock beat misses the very first change
        self.start([None] * (1 if self.stock else 3))
        events = [self.deploy, self.deploy, self.stop_for_a_while, self.replace_one, self.flush]
        if world.kind == "database":
            events += [self.change_a_row] * 12
        for _ in range(40):
            event = self.random.choice(events)
            self.log.append((world.time, event.__name__, event()))
            step = self.unit * self.random.randint(1, 3)
            world.run(step, step)
            self.disable_sent_one_offs()
        world.stop_beats()
        PeriodicTask.objects.all().delete()
        return Counter((name, time) for name, time, _ in world.messages)

    def cron_fields(self):
        if self.unit == HOUR:
            return {"minute": "0", "hour": self.random.choice(["*/3", "9", "21", "6,18"])}
        return {"minute": self.random.choice(["*", "*/2"])}

    def schedule(self):
        interval = self.unit * self.random.randint(2, 9)
        return self.random.choice([interval, interval, crontab(**self.cron_fields())])

    def start(self, files):
        for file in files:
            scheduler = STOCK[self.world.kind] if self.stock else None
            before = list(PeriodicTask.objects.values("pk", "interval", "crontab", "date_changed"))
            self.world.start(self.entries, file=file, scheduler=scheduler, **self.config)
            if self.stock and before:  # a restart of ours postpones no entry that has yet to run
                for row in before:
                    changed = row.pop("date_changed")
                    PeriodicTask.objects.filter(**row).update(date_changed=changed)
                for entry in self.world.beats[-1].scheduler.schedule.values():
                    entry.__init__(PeriodicTask.objects.get(name=entry.name), entry.app)
        self.world.settle()
        self.disable_sent_one_offs()

    def disable_sent_one_offs(self):
        """Ours do it as they send. A stock beat does it when it next asks the entry."""
        if self.stock and self.world.kind == "database":
            for entry in self.world.beats[0].scheduler.schedule.values():
                if entry.model.one_off and entry.model.total_run_count:
                    entry.is_due()

    def change_settings(self):
        name, choice = self.random.choice("abc"), self.random.randrange(6)
        if choice < 3 and name in self.entries:
            del self.entries[name]
        elif choice < 4:
            self.entries[name] = self.schedule()
        elif choice == 4:
            self.config["timezone"] = self.random.choice(ZONES)
        return dict(self.entries), self.config["timezone"]

    def deploy(self):
        settings = self.change_settings()
        for beat in list(self.world.beats):
            beat.stop()
            self.start([beat.file])
        return settings

    def stop_for_a_while(self):
        files = [beat.file for beat in self.world.beats]
        self.world.stop_beats()
        self.world.time += self.unit * self.random.randint(1, 12)
        if self.random.random() < 0.5:
            cache.clear()
        settings = self.change_settings()
        self.start(files)
        return settings

    def replace_one(self):
        """One of ours loses its file, which the others make up for."""
        beat = self.world.beats[0]
        beat.stop()
        self.start([beat.file if self.stock else None])

    def flush(self):
        cache.clear()

    def change_a_row(self):
        self.world.time += 1  # beats know a change by its time
        name = self.random.choice("xyz")
        soon = self.world.at(self.world.time + self.unit * self.random.randint(-6, 6))
        interval = every(self.unit * self.random.randint(2, 9))
        blank = {"interval": None, "crontab": None, "clocked": None, "start_time": None}
        clocked = ClockedSchedule.objects.create(clocked_time=soon)
        kinds = [
            {"interval": interval},
            {"interval": interval, "start_time": soon},
            {"crontab": cron(**self.cron_fields())},
            {"clocked": clocked, "one_off": True},
        ]
        fields = {**blank, "one_off": False, **self.random.choice(kinds)}
        if name not in self.rows:
            self.rows.add(name)
            add(name, **fields)
            return name, "add", fields

        def delete():
            PeriodicTask.objects.get(task=name).delete()
            self.rows.remove(name)

        changes = {
            "delete": delete,
            "make again": lambda: (
                PeriodicTask.objects.get(task=name).delete(),
                add(name, **fields),
            ),
            "rename": lambda: edit(name, name=f"{name} {self.world.time}"),
            "reschedule": lambda: edit(name, **fields),
            "set up again": lambda: edit(name, enabled=True, **fields),
            "pause": lambda: edit(name, enabled=False),
            "resume": lambda: edit(name, enabled=True),
            "move the last run": lambda: edit(name, last_run_at=soon),
            "clear the last run": lambda: edit(name, last_run_at=None),
            "reset": lambda: edit(name, last_run_at=None, total_run_count=0),
            "disable": lambda: admin_action("disable", name),
            "enable": lambda: admin_action("enable", name),
            "toggle": lambda: admin_action("toggle", name),
        }
        change = self.random.choice(list(changes))
        changes[change]()
        return name, change, soon, fields


@pytest.mark.parametrize("seed", [pytest.param(SEEDS[0], marks=pytest.mark.versions), *SEEDS[1:]])
@pytest.mark.slow
def test_three_of_ours_send_what_one_stock_beat_does(world, seed):
    stock = Story(world, seed, stock=True).play()
    story = Story(world, seed, stock=False)
    ours = story.play()
    assert len(stock) >= 10
    assert (ours - stock, stock - ours) == ({}, {}), "\n".join(map(str, story.log))
