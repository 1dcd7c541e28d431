// Runs in every MiniWoB++ page, beside the page's own `core` object and WOB_* globals.
(() => {
  const STYLE = `
    #reward-display, #sync-task-cover, #click-canvas { display: none !important; }
    body { background: white; overflow-x: hidden; }
    * { caret-color: transparent !important; caret-animation: manual; transition: none !important; }
    /* A native drop-down opens outside the page, where a screenshot cannot see it. */
    select:not([multiple], [size]), ::picker(select) { appearance: base-select; }`;
  const FIELD = "textarea, [contenteditable=true], input:not([type=button], [type=submit], [type=reset], " +
    "[type=checkbox], [type=radio], [type=range])";
  const WIDGETS = [
    ["[type=checkbox]", "CheckBox"],
    ["[type=radio]", "RadioButton"],
    [FIELD, "EditText"],
    ["select", "Spinner"],
    ["[type=range], .ui-slider-handle", "SeekBar"],
    ["button, input, [role=button]", "Button"],
    ["a, option, [role=tab], [role=menuitem]", "TextView"],
  ];
  const CONTROL = WIDGETS.map(([selector]) => selector).join(", ");
  const squeeze = (text) => (text ?? "").replace(/\s+/g, " ").trim();

  // The rectangle's part on the screen, or null if its centre is covered or scrolled out of sight.
  function visibleBox(rect, element) {
    const x1 = Math.max(rect.left, 0), x2 = Math.min(rect.right, innerWidth);
    const y1 = Math.max(rect.top, 0), y2 = Math.min(rect.bottom, innerHeight);
    if (x2 - x1 < 1 || y2 - y1 < 1) return null;
    const top = document.elementFromPoint((x1 + x2) / 2, (y1 + y2) / 2);
    return element.contains(top) ? [x1, y1, x2, y2] : null;
  }

  function textBox(node) {
    const range = document.createRange();
    range.selectNodeContents(node);
    const lines = [...range.getClientRects()].map((rect) => visibleBox(rect, node.parentElement)).filter(Boolean);
    if (!lines.length) return null;
    return [Math.min, Math.min, Math.max, Math.max].map((pick, i) => pick(...lines.map((line) => line[i])));
  }

  function widgetOf(element) {
    const match = WIDGETS.find(([selector]) => element.matches(selector));
    if (match) return match[1];
    const tappable = element.onclick || element.__onclick || getComputedStyle(element).cursor === "pointer";
    return tappable && !element.control && !element.querySelector(CONTROL) ? "TextView" : null;
  }

  // Many pages put a label just before its field and do not link the two.
  function labelOf(element) {
    const before = element.previousElementSibling;
    const loose = element.matches(FIELD) && before?.matches("label") && !before.control ? before : null;
    return squeeze((element.labels?.[0] ?? loose)?.innerText);
  }

  function describe(element, widget) {
    const checkable = widget === "CheckBox" || widget === "RadioButton";
    const label = labelOf(element);
    let text = squeeze(element.innerText ?? element.textContent);
    if (checkable) text = label;
    else if (widget === "Spinner") text = squeeze(element.selectedOptions[0]?.text);
    else if (element.type === "password") text = "*".repeat(element.value.length);
    else if (element.matches("input, textarea")) text = element.value;
    const hint = label || element.ariaLabel || element.placeholder || element.title || element.alt || "";
    return {
      widget, text, checkable,
      description: hint === text && widget !== "EditText" ? "" : hint,
      checked: Boolean(element.checked || element.selected),
      clickable: !element.disabled,
      focused: element === document.activeElement,
    };
  }

  function* walk(parent) {
    for (const node of parent.childNodes) {
      if (node instanceof Text) {
        const text = squeeze(node.data);
        const box = text && !parent.closest("label")?.control && textBox(node);
        if (box) yield { widget: "TextView", text, box };
      } else if (node instanceof Element && node.id !== "query") {
        const widget = widgetOf(node);
        // The first rectangle: the centre of a link that wraps is not on the link.
        const rect = widget && node.getClientRects()[0];
        const box = rect && visibleBox(rect, node);
        if (box) yield { ...describe(node, widget), box };
        if (!box || (widget === "Spinner" && node.querySelector("option")?.checkVisibility())) yield* walk(node);
      }
    }
  }

  window.tapwise = {
    start(seed) {
      document.head.appendChild(document.createElement("style")).textContent = STYLE;
      document.body.spellcheck = false;
      if (window.jQuery) jQuery.fx.off = true;
      // Leaving the page would lose the episode.
      addEventListener("submit", (event) => event.preventDefault());
      addEventListener("click", (event) => event.target.closest?.("a[href]") && event.preventDefault());
      core.setDataMode("train"); // the `miniwob` package's default
      Math.seedrandom(seed);
      core.startEpisodeReal();
      // EP_TIMER keeps its value: the page gives no reward once it is null.
      clearTimeout(core.EP_TIMER);
      core.clearTimer();
      const utterance = core.getUtterance();
      return utterance.utterance ?? utterance;
    },
    observe: () => JSON.stringify({ done: WOB_DONE_GLOBAL, nodes: [...walk(document.body)] }),
    succeeded: () => WOB_DONE_GLOBAL && WOB_RAW_REWARD_GLOBAL >= 1,
    editing: () => document.activeElement.matches(FIELD),
    // Scrolls what lies under the finger, and says whether anything moved.
    scroll([x, y, dx, dy]) {
      for (let element = document.elementFromPoint(x, y); element; element = element.parentElement) {
        const scrolls = /auto|scroll/.test(getComputedStyle(element).overflow);
        if (!scrolls && element !== document.scrollingElement) continue;
        const { scrollLeft, scrollTop } = element;
        element.scrollBy(scrolls ? -dx : 0, -dy);
        if (element.scrollLeft !== scrollLeft || element.scrollTop !== scrollTop) return true;
      }
      return false;
    },
  };
})();
