"""The tool calls of a run: asking for approval, starting them, and recording their results."""

import inspect
import time
from collections.abc import Generator, Mapping, Sequence
from functools import partial
from typing import TypeAlias

from strata._chat import as_tools
from strata._chat.rounds import call_of, pending_calls, result_message
from strata._conversation.execution import Execution
from strata._conversation.history import History
from strata._conversation.invocation import Invocation, describe_error
from strata._conversation.options import ChatOptions, ToolOptions
from strata._conversation.turn import LONGEST_SILENCE
from strata._events import Event, Message, Progress, ToolCall
from strata._runtime import timed_out
from strata._support.wakeup import Wakeup

# An event for the reader, or the most seconds for which it is to wait on `Calling.changed`.
Step: TypeAlias = Event | float


class Calling:
    """Each result joins the history the moment it is seen, so that no retry repeats its call."""

    def __init__(self, history: History, options: ToolOptions, chat: ChatOptions, deadline: float) -> None:
        self.changed = Wakeup()
        self.cancelled = False  # any thread may set it, and then notify `changed`
        self.on_loop = False  # whether the reader is a task
        self.inline = False  # whether sync tools run on the reader's thread
        self._history = history
        self._options = options
        self._deadline = deadline
        self._tools = {tool.name: tool for tool in as_tools(chat.get("tools") or ())}
        if idle := [name for name, tool in self._tools.items() if tool.function is None]:
            raise ValueError(
                f"run cannot call {', '.join(idle)}: give each tool as a function or a strata.Tool"
            )
        self._running: list[Invocation] = []
        self._approval: Execution | None = None
        self._progress = Progress("tools", 0, 0)
        self._silence_ends = 0.0

    def make_calls(self, written: Sequence[ToolCall]) -> Generator[Step, None, None]:
        """Those that have no result yet. `written` has them as the reader saw them, if it did."""
        entries = pending_calls(self._history.messages)
        known = {call.id: call for call in written}
        # Results are paired with calls that lack ids of their own by order, so those must end in order.
        has_ids = len({str(entry["id"]) for entry in entries if entry.get("id")}) == len(entries)
        is_concurrent = self._options.get("concurrent_tools") and has_ids
        self._progress = Progress("tools", 0, len(entries))
        self._silence_ends = time.perf_counter() + LONGEST_SILENCE
        for entry in entries:
            if not self._goes_on():
                return
            invocation = self._prepare(entry, known)
            if invocation.result is None:
                yield from self._ask_approval(invocation)
            if invocation.result:
                yield from self._record(invocation)
            elif self._goes_on():
                self._running.append(invocation)
                invocation.start(self._options.get("tool_timeout"), on_loop=self.on_loop, inline=self.inline)
            while self._running and not is_concurrent and not self.cancelled:
                yield from self._watch()
        while self._running and not self.cancelled:
            yield from self._watch()

    def _goes_on(self) -> bool:
        self._history.check_open()
        if time.perf_counter() > self._deadline:
            raise timed_out()
        return not self.cancelled

    def _prepare(self, entry: Message, known: Mapping[str, ToolCall]) -> Invocation:
        call = known.get(str(entry.get("id"))) or call_of(entry)
        on_error = self._options.get("on_tool_error") or describe_error
        return Invocation(entry, call, self._tools.get(call.name), on_error, self.changed)

    def _ask_approval(self, invocation: Invocation) -> Generator[Step, None, None]:
        approve = self._options.get("approve")
        if approve is None:
            return
        approval = Execution(
            partial(approve, invocation.call), inspect.iscoroutinefunction(approve), self.changed
        )
        self._approval = approval
        approval.start(on_loop=self.on_loop, inline=not self.on_loop)  # it may read from a terminal
        while not approval.advance():
            if self.cancelled:
                return
            yield from self._watch()
        self._approval = None
        if approval.error:
            raise approval.error
        # Anything else is likely a mistake, such as the text "no", and must not count as a yes.
        if not isinstance(approval.value, bool):
            raise TypeError(f"approve must return True or False, not {approval.value!r:.60}")
        if not approval.value:
            invocation.refuse("the user declined it")

    def _watch(self) -> Generator[Step, None, None]:
        """Records a call that has ended, or else waits for something to change."""
        for invocation in self._running:
            invocation.advance()
            if invocation.result:
                yield from self._record(invocation)
                return
        if not self._goes_on():
            return
        now = time.perf_counter()
        if now >= self._silence_ends:
            self._silence_ends = now + LONGEST_SILENCE
            yield self._progress
        else:
            yield min(self._deadline, self._silence_ends, *(each.deadline for each in self._running)) - now

    def _record(self, invocation: Invocation) -> Generator[Step, None, None]:
        assert invocation.result
        self._add_result(invocation)
        self._progress = Progress("tools", self._progress.done + 1, self._progress.total)
        self._silence_ends = time.perf_counter() + LONGEST_SILENCE
        yield invocation.result

    def _add_result(self, invocation: Invocation) -> None:
        if invocation.result:
            message = result_message(invocation.entry, invocation.result.content)
            self._history.messages = [*self._history.messages, message]
        if invocation in self._running:
            self._running.remove(invocation)

    def stop(self) -> bool:
        """Cancel whatever is async. True once all of that has ended."""
        executions = [each.execution for each in self._running] + ([self._approval] if self._approval else [])
        for execution in executions:
            execution.cancel()
        return all(execution.has_ended for execution in executions if execution.is_async)

    def abandon(self) -> list[Event]:
        """Settle the calls that are still running, without waiting. Returns the results that they got."""
        self.stop()
        results: list[Event] = []
        for invocation in self._running.copy():
            invocation.abandon()
            self._add_result(invocation)
            if invocation.result:
                results.append(invocation.result)
        return results
