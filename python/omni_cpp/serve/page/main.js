import { $, api, apiKey, element, notify } from "./common.js";
import "./call.js";
import "./chat.js";

const tabs = [...document.querySelectorAll("[role=tab]")];
for (const tab of tabs) {
  tab.onclick = () => {
    for (const each of tabs) {
      each.setAttribute("aria-selected", each === tab);
      $(each.getAttribute("aria-controls")).hidden = each !== tab;
    }
  };
}

async function meetServer() {
  try {
    const { voices } = await (await api("v1/audio/voices")).json();
    const { data } = await (await api("v1/models")).json();
    const chosen = $("voice").value;
    $("voice").replaceChildren(...voices.map((name) => element("option", name)));
    if (voices.includes(chosen)) $("voice").value = chosen;
    $("model").textContent = `Model: ${data[0].id}`;
    notify();
  } catch (error) {
    notify(error.message);
  }
}

$("open-settings").onclick = () => $("settings").showModal();
$("close-settings").onclick = () => {
  $("settings").close();
  sessionStorage.setItem("key", apiKey());
  meetServer();
};

$("key").value = sessionStorage.getItem("key") ?? "";
$("key-field").hidden = !apiKey();
meetServer();
