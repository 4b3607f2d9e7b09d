import OpenAI from "openai";

const client = new OpenAI();
const messages = [];
for (let number = 0; number < 7; number++) {
  messages.push({ role: "user", content: `Round ${number}.` });
  const reply = await client.chat.completions.create({ model: "gpt-4o-mini", messages });
  messages.push({ role: "assistant", content: reply.choices[0].message.content });
  console.log(messages.at(-1).content);
}
