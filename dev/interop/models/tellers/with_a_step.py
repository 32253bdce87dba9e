from openai import AsyncOpenAI
from temporalio import activity

from countermand import Saga, current_step, delegation


@activity.defn
async def write(wish: str) -> str:
    text, messages = "", [{"role": "user", "content": wish}]
    async with AsyncOpenAI() as client:
        stream = await client.chat.completions.create(
            model="smollm2", messages=messages, stream=True
        )
        async for chunk in stream:
            if words := chunk.choices and chunk.choices[0].delta.content:
                text += words
                current_step().emit("reply", words)
    return text


@delegation
async def tell(saga: Saga, wish: str) -> str:
    return await saga.step(write, wish, on_cancel="interrupt", read_only=True, timeout="10m")
